// What the page knows, how it keeps that up to date, and its keys.

const POLL_MS = 1000;
const POLL_WHILE_READING_MS = 300;
const TYPING_PAUSE_MS = 150;
const NARROW = matchMedia("(max-width: 860px)");

let contents = { runs: [], comparisons: [] };
let run = emptyRun(-1, "");
let lastUpdate = Promise.resolve();
let isFollowingALink = address.get("group") !== "";

function emptyRun(number, name) {
  return {
    number,
    name,
    summary: null,
    groupsById: new Map(),
    groups: [],
    counts: countChoices([]),
    episodes: 0,
    epoch: null,
    lines: 0,
    progress: 1,
    search: { key: "", matches: new Set() },
    found: [],
    foundFor: "",
    page: 0,
    chosen: null,
  };
}

// The run that the address names; or else the first, and in a comparison the first that competes.
function wantedRun() {
  const named = contents.runs.findIndex(({ name }) => name === address.get("run"));
  if (named >= 0 || !contents.runs.length) return named;
  return Math.max(0, contents.runs.findIndex((r) => r.comparison === null || r.competes));
}

// Updates take turns, so that a slow answer never lands on a later state.
function update({ asksAgain }) {
  lastUpdate = lastUpdate
    .then(async () => {
      if (asksAgain) contents = await source.contents();
      const number = wantedRun();
      const isAnother = number !== run.number;
      if (isAnother) run = emptyRun(number, contents.runs[number].name);
      if (number >= 0 && (asksAgain || isAnother || !run.summary)) await readRun();
      await show();
    })
    .catch((error) => setText(byId("notice"), `This page is not up to date: ${error.message}.`));
  return lastUpdate;
}

async function readRun() {
  const { number } = run;
  let [summary, listing] = await Promise.all([
    source.summary(number),
    source.groups(number, run.lines),
  ]);
  if (run.epoch !== null && listing.epoch !== run.epoch) {
    // A resumed run has cut its log back.
    run = emptyRun(number, run.name);
    listing = await source.groups(number, 0);
  }
  const { epoch, lines, progress, of } = listing;
  Object.assign(run, { summary, epoch, lines, progress, of });
  for (const group of listing.groups) run.groupsById.set(group.id, group);
  if (listing.groups.length) {
    run.groups = [...run.groupsById.values()];
    run.counts = countChoices(run.groups);
    run.episodes = sum(run.groups.map((group) => group.size));
  }
}

async function show() {
  const entry = contents.runs[run.number];
  const comparison = contents.comparisons[entry ? entry.comparison : 0];
  const name = comparison?.name ?? run.name;
  const isMissing = address.get("run") && address.get("run") !== run.name;
  document.title = `${name} · mtrl view`;
  setText(byId("heading"), name);
  setText(byId("notice"), isMissing ? `There is no run ${address.get("run")} here.` : "");
  showComparison(comparison);
  byId("summary").hidden = byId("browse").hidden = !entry;
  if (!entry) return;
  showRunMenu(contents.runs, entry);
  showSummary(run.summary);
  await findGroups(isMissing);
  showEpisodeCount();
  showFilters(run.counts);
  showGroups(run);
  await Promise.all([showDetail(run), showCharts(run.summary, entry.competes)]);
  if (isFollowingALink && (run.chosen || run.progress === 1)) {
    isFollowingALink = false;
    byId("detail").scrollIntoView();
  }
}

async function findGroups(isAnotherRun) {
  const text = address.get("text");
  const key = `${run.lines} ${text}`;
  if (text && run.search.key !== key) {
    run.search = { key, matches: new Set(await source.search(run.number, text)) };
    if (text !== address.get("text")) return findGroups(isAnotherRun); // more was typed meanwhile
  }
  const filters = JSON.stringify([run.lines, FILTERS.map(address.get)]);
  if (run.foundFor !== filters) run.found = filtered(run.groups, run.search.matches);
  run.foundFor = filters;
  const wanted = isAnotherRun ? "" : address.get("group");
  const before = run.chosen?.id;
  run.chosen = wanted ? run.groups.find((group) => group.name === wanted) : suggestedGroup();
  if (run.chosen && run.chosen.id !== before) turnToChosen();
  run.page = Math.max(0, Math.min(run.page, Math.ceil(run.found.length / PAGE_LENGTH) - 1));
}

// Until the reader chooses, a group with both outcomes has the most to show, and then a failure.
function suggestedGroup() {
  const latest = run.found.slice(0, PAGE_LENGTH);
  return (
    run.found.find((group) => group.id === run.chosen?.id) ??
    latest.find(OUTCOME_FILTERS.mixed) ??
    latest.find(OUTCOME_FILTERS["not all solved"]) ??
    latest[0]
  );
}

function turnToChosen() {
  run.page = Math.max(0, Math.floor(run.found.indexOf(run.chosen) / PAGE_LENGTH));
}

async function turnPage(shift) {
  run.page += shift;
  await update({ asksAgain: false });
  byId("groups").scrollTop = 0;
}

function showEpisodeCount() {
  const count = run.episodes;
  const episodes =
    run.of > count ? `${whole(count)} of ${counted(run.of, "episode")}` : counted(count, "episode");
  const isPending = run.summary.is_an_evaluation && !count;
  const reading = run.progress < 1 && `reading, ${Math.floor(100 * run.progress)}%`;
  setText(byId("status"), joined(!isPending && episodes, reading));
}

async function follow() {
  if (!document.hidden || run.number < 0) await update({ asksAgain: true });
  if (!embedded) setTimeout(follow, run.progress < 1 ? POLL_WHILE_READING_MS : POLL_MS);
}

function applyFilters() {
  const values = Object.fromEntries(FILTERS.map((id) => [id, byId(id).value]));
  if (FILTERS.every((id) => values[id] === address.get(id))) return;
  Object.assign(run, { page: 0, chosen: null });
  address.replace({ ...values, ...NO_GROUP });
}

async function moveInList(shift) {
  await lastUpdate;
  const place = Math.max(0, Math.min(run.found.length - 1, run.found.indexOf(run.chosen) + shift));
  const group = run.found[place];
  if (!group) return;
  run.chosen = group;
  turnToChosen();
  address.replace({ ...NO_GROUP, run: run.name, group: group.name });
  await update({ asksAgain: false });
  byId(`group-${group.id}`)?.focus();
}

function goToEpisodes() {
  byId("detail").focus({ preventScroll: true });
  byId("detail").scrollIntoView();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) return;
  const isInList = byId("groups").contains(event.target);
  const shift = { j: 1, k: -1, ...(isInList && { ArrowDown: 1, ArrowUp: -1 }) }[event.key];
  if (shift) moveInList(shift);
  else if (event.key === "/") byId("text").focus();
  else return;
  event.preventDefault();
}

let typingTimer = null;
byId("filters").oninput = () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(applyFilters, TYPING_PAUSE_MS);
};
byId("filters").onchange = applyFilters;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("text").onkeydown = async (event) => {
  if (event.key !== "Enter") return;
  applyFilters();
  await update({ asksAgain: false });
  moveInList(0);
};
byId("clear").onclick = () => {
  for (const id of FILTERS) byId(id).value = "";
  applyFilters();
  byId("text").focus();
};
byId("later").onclick = () => turnPage(-1);
byId("earlier").onclick = () => turnPage(1);
byId("groups").onclick = (event) => {
  const byKeyboard = event.detail === 0;
  // After the link has been followed, which would otherwise take the focus back.
  if (byKeyboard || NARROW.matches) setTimeout(goToEpisodes);
};
byId("run").onchange = ({ target }) => {
  location.hash = address.with({ ...NO_GROUP, run: target.value });
};
byId("skip").onclick = goToEpisodes;
document.addEventListener("keydown", onKey);
window.addEventListener("hashchange", () => update({ asksAgain: false }));

follow();
