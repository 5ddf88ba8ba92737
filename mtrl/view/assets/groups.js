// The list of groups, and its filters.

const PAGE_LENGTH = 100;
const FILTERS = ["text", "outcome", "cause", "phase", "flag", "env", "step"];
const MENUS = {
  outcome: "Any outcome",
  cause: "Any cause",
  phase: "Any phase",
  flag: "Any audit flag",
  env: "Any environment",
};
const OUTCOME_FILTERS = {
  "not all solved": (group) => group.unsolved + group.unscored > 0,
  mixed: (group) => group.solved > 0 && group.unsolved > 0,
  "all solved": (group) => group.solved === group.size,
  "none solved": (group) => group.solved === 0 && group.unsolved > 0 && !group.unfinished,
  "some not scored": (group) => group.unscored > 0,
  "some unfinished": (group) => group.unfinished > 0,
};
const PHASE_NAMES = {
  train: "training",
  base: "held out, at the start",
  warmup: "held out, after warm-up",
  final: "held out, at the end",
  score: "the model",
  against: "the other model",
};
const NO_GROUP = { group: "", episode: "", view: "" };

const phaseName = (phase) => (Object.hasOwn(PHASE_NAMES, phase) ? PHASE_NAMES[phase] : phase);

function whenOf({ phase, step, last_step }) {
  if (!step) return phaseName(phase);
  if (phase === "final") return `held out, after step ${step}`;
  return last_step > step ? `steps ${step}–${last_step}` : `step ${step}`;
}

// Only an episode that has ended and was scored counts as solved or not.
function tallyOf({ solved, unsolved, unscored, unfinished, aided, aided_solved, reward, role }) {
  const scored = solved + unsolved;
  return joined(
    scored && `${solved} of ${scored} solved`,
    unscored && `${unscored} not scored`,
    unfinished && `${unfinished} unfinished`,
    reward !== null && `${role ? `${role}'s ` : ""}reward ${withMinus(reward.toFixed(2))}`,
    aided && `${aided_solved} of ${aided} more solved after the expert began`,
  );
}

// For each menu: how many groups have each of its values.
function countChoices(groups) {
  const counts = Object.fromEntries(Object.keys(MENUS).map((id) => [id, new Map()]));
  const count = (id, value) => counts[id].set(value, (counts[id].get(value) ?? 0) + 1);
  const outcomes = Object.entries(OUTCOME_FILTERS);
  for (const group of groups) {
    for (const [outcome, holds] of outcomes) if (holds(group)) count("outcome", outcome);
    for (const cause of group.causes) count("cause", cause);
    for (const sign of group.signs) count("flag", sign);
    if (group.env) count("env", group.env);
    count("phase", group.phase);
  }
  return counts;
}

function showFilters(counts) {
  for (const [id, any] of Object.entries(MENUS)) {
    const chosen = address.get(id);
    const values = distinct([...counts[id].keys(), chosen]).filter(Boolean).sort();
    const label = (value) =>
      `${id === "phase" ? phaseName(value) : value} (${whole(counts[id].get(value) ?? 0)})`;
    // Counts change as a run goes on, which must not close a menu that is being read.
    if (document.activeElement !== byId(id) || byId(id).value !== chosen) {
      offer(byId(id), [["", any], ...values.map((value) => [value, label(value)])], chosen);
    }
    byId(id).hidden = !values.length;
  }
  byId("step").hidden = !address.get("step") && !counts.phase.has("train");
  for (const id of ["text", "step"]) {
    if (byId(id) !== document.activeElement) byId(id).value = address.get(id);
  }
  byId("clear").hidden = !FILTERS.some(address.get);
}

// `matches` holds the ids of the groups that have the searched text. The latest come first.
function filtered(groups, matches) {
  const [text, outcome, cause, phase, flag, env, step] = FILTERS.map(address.get);
  const hasOutcome = new Map(Object.entries(OUTCOME_FILTERS)).get(outcome) ?? (() => !outcome);
  const passes = (group) =>
    hasOutcome(group) &&
    (!text || matches.has(group.id)) &&
    (!cause || group.causes.includes(cause)) &&
    (!phase || group.phase === phase) &&
    (!flag || group.signs.includes(flag)) &&
    (!env || group.env === env) &&
    (!step || (group.step <= Number(step) && Number(step) <= group.last_step));
  return groups.filter(passes).reverse();
}

function showGroups({ found, groups, page, chosen, name }) {
  const start = page * PAGE_LENGTH;
  const listed = found.slice(start, start + PAGE_LENGTH);
  const end = start + listed.length;
  const of = found.length < groups.length ? `${whole(found.length)} of ` : "";
  const part = listed.length < found.length ? `, ${whole(start + 1)}–${whole(end)} listed` : "";
  setText(byId("count"), `${of}${counted(groups.length, "group")}${part}`);
  byId("pages").hidden = !part;
  byId("later").disabled = start === 0;
  byId("earlier").disabled = end === found.length;
  const list = byId("groups");
  const linkTo = (group) => address.with({ ...NO_GROUP, run: name, group });
  if (hasChanged(list, [listed, linkTo("")])) {
    fill(list, listed.map((group) => entryOf(group, linkTo(group.name))));
  }
  // Tab stops at one entry only, and the arrow keys move between them.
  const stop = listed.includes(chosen) ? chosen : listed[0];
  list.querySelectorAll("a").forEach((link, place) => {
    link.tabIndex = listed[place] === stop ? 0 : -1;
    link.ariaCurrent = String(listed[place] === chosen);
  });
  const current = chosen && byId(`group-${chosen.id}`);
  if (current && hasChanged(byId("browse"), [name, chosen.id])) revealInList(current);
}

function entryOf(group, href) {
  const facts = joined(whenOf(group), group.env, tallyOf(group), group.signs.length && "⚑");
  const lines = [span("title", group.title), span("faint", facts)];
  return element("li", {}, element("a", { id: `group-${group.id}`, href }, lines));
}

// `scrollIntoView` would scroll the whole page too.
function revealInList(entry) {
  const list = byId("groups");
  const lowest = entry.offsetTop + entry.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(entry.offsetTop, Math.max(list.scrollTop, lowest));
}
