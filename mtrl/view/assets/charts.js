const COLOURS = ["#2f7ed8", "#e0731d", "#2e9e6b", "#b45bc4", "#c9a400", "#d6455d", "#2aa8b8", "#85796b"];
const FIRST_METRICS = ["success", "held-out success", "reward", "entropy"];
const PLOT = { width: 300, height: 120, left: 40, right: 290, top: 8, bottom: 102 };

// The seeds of one trainer share a colour.
const family = (run) => run.name.replace(/-seed-\d+$/, "");

function showCharts(runs) {
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.series)))];
  const families = [...new Set(runs.map(family))];
  const colourOf = (name) => COLOURS[families.indexOf(name) % COLOURS.length];
  byId("curves").hidden = !metrics.length;
  FIRST_METRICS.forEach((first, place) => {
    const chart = byId("charts").children[place] ?? byId("charts").appendChild(
      box("chart", element("select", { ariaLabel: "Metric" }), drawn("svg", {})));
    const [select] = chart.children;
    const draw = () => chart.lastChild.replaceWith(lines(select.value, runs, colourOf));
    offer(select, metrics.map((name) => [name, name.replaceAll("_", " ")]));
    if (!select.dataset.chosen && metrics.includes(first)) select.value = first;
    select.onchange = () => { select.dataset.chosen = "yes"; draw(); };
    draw();
  });
  const key = (name) => element("span", {}, element("span", { style: `color: ${colourOf(name)}` }, "● "), name);
  byId("legend").replaceChildren(...(runs.length > 1 ? families.map(key) : []));
}

function lines(metric, runs, colourOf) {
  const curves = runs.map((run) => [run, (run.series[metric] ?? []).filter(([, value]) => value !== null)]);
  const points = curves.flatMap(([, own]) => own);
  const last = points.reduce((most, [step]) => Math.max(most, step), 1);
  const low = points.reduce((least, [, value]) => Math.min(least, value), 0);
  const high = points.reduce((most, [, value]) => Math.max(most, value), metric.endsWith("success") ? 1 : low) || 1;
  const x = (step) => PLOT.left + (step / last) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - ((value - low) / (high - low || 1)) * (PLOT.bottom - PLOT.top);
  return drawn("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `${metric} by step` },
    [low, (low + high) / 2, high].flatMap((value) => [
      drawn("line", { class: "rule", x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      drawn("text", { x: PLOT.left - 5, y: y(value) + 3, "text-anchor": "end" }, brief(value)),
    ]),
    drawn("text", { x: PLOT.left, y: PLOT.height - 4 }, "0"),
    drawn("text", { x: PLOT.right, y: PLOT.height - 4, "text-anchor": "end" }, `step ${last}`),
    curves.map(([run, own]) => drawn("g", { fill: colourOf(family(run)) },
      drawn("polyline", { points: own.map(([s, v]) => `${x(s)},${y(v)}`).join(" "), fill: "none",
                          stroke: colourOf(family(run)), "stroke-width": 1.5 }, drawn("title", {}, run.name)),
      (own.length <= 60 ? own : []).map(([s, v]) =>
        drawn("circle", { cx: x(s), cy: y(v), r: 2 }, drawn("title", {}, `${run.name}, step ${s}: ${brief(v)}`))))));
}
