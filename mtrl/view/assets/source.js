// The data is in the page itself, or else with the server.
const embedded = JSON.parse(byId("data").textContent);

async function fetched(path) {
  const reply = await fetch(path);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

const source = embedded
  ? {
      overview: async () => embedded.overview,
      groups: async (run, start) => ({ ...embedded.runs[run], groups: embedded.runs[run].groups.slice(start) }),
      episodes: async (run, group) => embedded.runs[run].episodes[group],
    }
  : {
      overview: () => fetched("overview"),
      groups: (run, start) => fetched(`groups/${run}/${start}`),
      episodes: (run, group) => fetched(`episodes/${run}/${group}`),
    };
