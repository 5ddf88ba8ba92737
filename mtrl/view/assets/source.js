// Where the data comes from: the page itself, or else the server.

const embedded = JSON.parse(byId("data").textContent);
let serverIdentity = null;

async function fetched(path, query = {}) {
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("mtrl view does not answer");
  });
  const identity = reply.headers.get("X-Viewer");
  if (identity) serverIdentity ??= identity;
  if (identity && identity !== serverIdentity) {
    // Another viewer has taken the port, and nothing on this page need be true of its runs.
    location.reload();
    await new Promise(() => {});
  }
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

const serverSource = {
  contents: () => fetched("contents"),
  summary: (run) => fetched(`summary/${run}`),
  chart: (run, metric) => fetched(`chart/${run}`, { metric }),
  groups: (run, since) => fetched(`groups/${run}/${since}`),
  search: (run, text) => fetched(`search/${run}`, { text }),
  group: (run, group) => fetched(`group/${run}/${group}`),
  tokens: (run, group, episode) => fetched(`tokens/${run}/${group}/${episode}`),
};

const NO_TOKENS_IN_FILE = {
  note: "This file leaves out this episode's tokens. mtrl view shows them.",
  turns: [],
};

const fileSource = {
  contents: async () => embedded.contents,
  summary: async (run) => embedded.runs[run].summary,
  chart: async (run, metric) => embedded.charts[run][metric],
  groups: async (run) => embedded.runs[run].listing,
  search: async (run, text) => searchInFile(embedded.runs[run], text.toLowerCase()),
  group: async (run, group) => embedded.runs[run].episodes[group],
  tokens: async (run, group, episode) =>
    embedded.runs[run].tokens[`${group}/${episode}`] ?? NO_TOKENS_IN_FILE,
};

function searchInFile(run, wanted) {
  const textsOf = (episode) => [
    episode.failure ?? "",
    ...episode.answers,
    ...episode.items
      .filter((item) => item.kind !== "note" && !item.from?.endsWith("tools"))
      .flatMap((item) => [item.text, ...(item.exceptions ?? [])]),
  ];
  const matches = (group) =>
    [group.task, ...run.episodes[group.id].flatMap(textsOf)].some((text) =>
      text.toLowerCase().includes(wanted),
    );
  return run.listing.groups.filter(matches).map((group) => group.id);
}

const source = embedded ? fileSource : serverSource;
