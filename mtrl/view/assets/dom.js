"use strict";
// Everything that is shown goes through `append`, so a string can only ever become a text node.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat());
  return made;
}

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat());
  return made;
}

// It leaves an unchanged menu alone, so that a live update does not close it.
function offer(select, choices, none) {
  const entries = [...(none ? [["", none]] : []), ...choices.map((c) => (Array.isArray(c) ? c : [c, c]))];
  if (select.dataset.entries === JSON.stringify(entries)) return;
  select.dataset.entries = JSON.stringify(entries);
  const chosen = select.value;
  select.replaceChildren(...entries.map(([value, text]) => element("option", { value }, text)));
  if (entries.some(([value]) => String(value) === chosen)) select.value = chosen;
}

const byId = (id) => document.getElementById(id);
const box = (className, ...children) => element("div", { className }, ...children);
const chip = (text, kind = "") => element("span", { className: `chip ${kind}` }, text);
const signed = (value) => (value <= -0.005 ? "−" : "+") + Math.abs(value).toFixed(2);
const brief = (value) => String(Number(value.toPrecision(3)));
