const PAGE = 100, POLL_MS = 2000;
const OPEN_GROUPS = 8; // the last ones may still gain episodes
const OUTCOMES = {
  "": () => true,
  mixed: (g) => g.solved > 0 && g.solved < g.size,
  "all solved": (g) => g.solved === g.size,
  "none solved": (g) => g.solved === 0,
};
const state = { run: 0, epoch: 0, groups: [], shown: PAGE, chosen: null, curves: "", listed: "", asked: 0 };

const when = (group) => (group.step ? `step ${group.step}` : `held out, ${group.phase}`) + (group.role ? ` · ${group.role}` : "");
const tally = (group) => `${group.solved} of ${group.size} solved · reward ${group.reward.toFixed(2)}`;

async function refresh() {
  const { run } = state, start = Math.max(0, state.groups.length - OPEN_GROUPS);
  const [runs, listing] = await Promise.all([source.overview(), source.groups(run, start)]);
  if (run !== state.run || start > state.groups.length) return;
  if (listing.epoch !== state.epoch && start > 0) return load(run);
  Object.assign(state, { epoch: listing.epoch, groups: state.groups.slice(0, start).concat(listing.groups) });

  offer(byId("run"), runs.map((own, number) => [number, own.name]));
  byId("about").textContent = runs[run].about;
  if (state.curves !== (state.curves = JSON.stringify(runs))) showCharts(runs);
  const episodes = state.groups.reduce((sum, group) => sum + group.size, 0);
  byId("status").textContent = [
    `${episodes.toLocaleString("en")} ${listing.of > episodes ? `of ${listing.of.toLocaleString("en")} ` : ""}episodes`,
    listing.progress < 1 ? `reading, ${Math.floor(100 * listing.progress)}%` : embedded ? "" : "live",
    listing.unreadable ? `${listing.unreadable} lines unreadable` : "",
  ].filter(Boolean).join(" · ");
  if (state.listed !== (state.listed = `${run} ${listing.epoch} ${episodes}`)) showGroups();
}

function load(run) {
  Object.assign(state, { run, groups: [], chosen: null, listed: "" });
  byId("detail").replaceChildren();
  return refresh();
}

function showGroups() {
  offer(byId("phase"), [...new Set(state.groups.map((group) => group.phase))], "any phase");
  offer(byId("sign"), [...new Set(state.groups.flatMap((group) => group.signs))].sort(), "any flag");
  const [text, phase, outcome, sign, step] = ["text", "phase", "outcome", "sign", "step"].map((id) => byId(id).value);
  const words = text.toLowerCase();
  const found = state.groups.filter((g) =>
    (!phase || g.phase === phase) && (!sign || g.signs.includes(sign)) && (!step || g.step === Number(step)) &&
    OUTCOMES[outcome](g) && (!words || g.task === text || g.title.toLowerCase().includes(words))).reverse();
  byId("count").textContent = `${found.length.toLocaleString("en")} groups, the latest first`;
  byId("more").hidden = found.length <= state.shown;
  const first = state.chosen === null && (found.find(OUTCOMES.mixed) ?? found[0]);
  if (first) choose(first, [first]);
  byId("groups").replaceChildren(...found.slice(0, state.shown).map((group) => element("li", {},
    element("button", { value: group.id, ariaCurrent: String(group.id === state.chosen), onclick: () => choose(group, [group]) },
      element("span", { className: "title" }, group.title),
      element("span", { className: "faint" }, `${when(group)} · ${tally(group)}${group.signs.length ? " · ⚑" : ""}`)))));
}

async function choose(chosen, groups) {
  const asked = ++state.asked;
  state.chosen = chosen.id;
  for (const button of byId("groups").querySelectorAll("button")) button.ariaCurrent = String(button.value === String(chosen.id));
  const same = state.groups.filter((g) => g.task === chosen.task && g.title === chosen.title && g.role === chosen.role);
  const toggle = groups.length > 1
    ? element("button", { onclick: () => choose(chosen, [chosen]) }, "One group")
    : element("button", { onclick: () => choose(chosen, [same[0], same.at(-1)]), hidden: same.length < 2 }, "Early and late");
  const panes = await Promise.all(groups.map(async (group) => {
    const episodes = await source.episodes(state.run, group.id);
    return box("pane", element("h2", {}, episodes[0].opening.join("\n") || group.task),
      box("head", element("span", { className: "faint" }, `${when(group)} · ${tally(group)}`), group === groups.at(-1) ? toggle : []),
      episodeTree(episodes));
  })).catch(report);
  if (panes && asked === state.asked) byId("detail").replaceChildren(...panes);
}

function report(error) {
  byId("status").textContent = `Not up to date: ${error.message}`;
}

async function follow() {
  await refresh().catch(report);
  if (!embedded) setTimeout(follow, POLL_MS);
}

byId("run").onchange = (event) => load(Number(event.target.value)).catch(report);
byId("filters").oninput = () => { state.shown = PAGE; showGroups(); };
byId("filters").onsubmit = (event) => event.preventDefault();
byId("more").onclick = () => { state.shown += PAGE; showGroups(); };
follow();
