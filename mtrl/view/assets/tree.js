// A group's episodes as a tree: they share a node for as long as they said and heard the same.

const FOLD_AFTER_CHARS = 1200;
const OUTCOME_NAMES = {
  solved: "solved",
  unsolved: "not solved",
  unscored: "not scored",
  unfinished: "unfinished",
};
const STOP_NAMES = { token_limit: "cut off by a token limit", action_closed: "stopped by mtrl" };
const NODE_IDENTITY = [
  ...["kind", "from", "role", "text", "depth"],
  ...["stop", "invalid", "exceptions", "by_expert"],
];
const FOLDED_MESSAGES = {
  system: "System prompt",
  tools: "Tools",
  "last-tools": "Tools of the last request",
};

// `linkTo` gives the address of one episode.
function episodeTree(episodes, linkTo) {
  const turns = episodes.flatMap(({ items }) => items.filter((item) => item.kind === "turn"));
  const context = {
    largestAdvantage: most([1e-9, ...turns.map((turn) => Math.abs(turn.advantage ?? 0))]),
    spansSteps: distinct(turns.map((turn) => turn.step)).length > 1,
    isGame: turns.some((turn) => turn.role),
  };
  const root = box("tree");
  const waiting = [[root, episodes, 0]];
  while (waiting.length) {
    const [parent, sharing, place] = waiting.pop();
    const paths = groupedBy(sharing, (episode) => nodeKey(episode, place));
    for (const path of paths) {
      const home = paths.length > 1 ? parent.appendChild(branchNode(path)) : parent;
      if (place < path[0].items.length) {
        home.append(itemNode(path.map((episode) => episode.items[place]), context));
        waiting.push([home, path, place + 1]);
      } else {
        home.append(endingNode(path, linkTo));
      }
    }
  }
  return root;
}

function nodeKey(episode, place) {
  if (place >= episode.items.length) {
    const { outcome, ending, failure, roles, signs } = episode;
    return JSON.stringify([outcome, ending, failure, roles, signs]);
  }
  return JSON.stringify(NODE_IDENTITY.map((field) => episode.items[place][field]));
}

function branchNode(episodes) {
  const numbers = episodes.map((episode) => episode.number).join(", ");
  return box("branch", box("label", `${episodes.length > 1 ? "Episodes" : "Episode"} ${numbers}`));
}

function itemNode(items, context) {
  const [item] = items;
  const makers = {
    turn: () => turnNode(items, context),
    message: () => messageNode(item, context),
    note: () => box("note", item.text),
  };
  const node = makers[item.kind]();
  node.classList.toggle("aside", item.depth > 0);
  return node;
}

function messageNode({ from, role, text }, { isGame }) {
  const owner = isGame ? ` of ${role}` : "";
  if (Object.hasOwn(FOLDED_MESSAGES, from)) {
    const preview = from === "system" ? span("preview", text.slice(0, 200)) : null;
    return element(
      "details",
      { className: `message ${from}`, open: hasSearchedText(text) },
      element("summary", {}, span("label", FOLDED_MESSAGES[from] + owner), preview),
      box("text", highlighted(text)),
    );
  }
  const sender = from === "assistant" ? "assistant, given" : from;
  return box("message", span("label", isGame ? `${role} reads` : sender), longText(text));
}

// `turns` are the same turn in each episode that shares it.
function turnNode(turns, { largestAdvantage, spansSteps }) {
  const sampled = turns.filter((turn) => !turn.copied);
  const counting = sampled.length ? sampled : turns;
  const [turn] = counting;
  const advantages = sampled.map((taken) => taken.advantage).filter((value) => value !== null);
  const mean = sum(advantages) / (advantages.length || 1);
  const weights = sampled.map((taken) => taken.weight);
  const brief = (value) => plainNumber(value, 3);
  const copies = sampled.length ? turns.length - sampled.length : 0;
  const heading = joined(
    `Turn ${turn.number}`,
    turn.role,
    turn.by_expert && "by the expert",
    spansSteps && `step ${distinct(counting.map((taken) => taken.step)).join(", ")}`,
    turns.length > 1 && `in ${turns.length} episodes${copies ? `, copied in ${copies}` : ""}`,
    turn.rewritten && "in a new context",
  );
  const node = box(
    "turn",
    box("head", span("label", heading), span("training", trainingOf(counting))),
    longText(turn.text),
    turn.exceptions.map((exception) => box("exception", highlighted(exception))),
    box(
      "chips",
      advantages.length ? chip(`advantage ${spread(advantages, signed)}`, "strong") : null,
      weights.some((weight) => weight !== 1) ? chip(`weight ${spread(weights, brief)}`) : null,
      rewardChips(counting.map((taken) => taken.rewards)),
      verdictChips(counting.map((taken) => taken.verdicts)),
      STOP_NAMES[turn.stop] ? chip(STOP_NAMES[turn.stop], "warning") : null,
      turn.invalid ? chip("invalid", "warning") : null,
    ),
  );
  node.style.background = advantageColour(mean, largestAdvantage);
  return node;
}

function advantageColour(advantage, largest) {
  const strength = (0.3 * Math.abs(advantage)) / largest;
  return `rgb(var(${advantage < 0 ? "--down" : "--up"}) / ${strength})`;
}

function trainingOf(turns) {
  if (!turns[0].tokens) return "";
  const tokens = distinct(turns.map((turn) => turn.tokens)).map(whole).join(" or ");
  const size = `${tokens} ${tokens === "1" ? "token" : "tokens"}`;
  const trained = turns.filter((turn) => !turn.untrained).length;
  const reasons = distinct(turns.map((turn) => turn.untrained));
  if (!trained) return `${size}, not trained: ${reasons.join("; ")}`;
  return `${size}, trained${trained < turns.length ? ` in ${trained} of ${turns.length}` : ""}`;
}

// The mean, with the range where episodes differ.
function spread(values, format) {
  if (values.includes(null)) return format(null);
  const [low, high] = [format(least(values)), format(most(values))];
  return low === high ? low : `${format(sum(values) / values.length)} (${low} to ${high})`;
}

function rewardChips(rewardsByEpisode) {
  return distinct(rewardsByEpisode.flatMap(Object.keys)).map((name) => {
    const values = rewardsByEpisode.map((rewards) => (name in rewards ? rewards[name] : 0));
    const kind = values.every((value) => value === 0) ? "reward zero" : "reward";
    return chip(`${name} ${spread(values, signed)}`, kind);
  });
}

function verdictChips(verdictsByEpisode) {
  const answers = verdictsByEpisode.flatMap(Object.entries).flatMap(([name, questions]) =>
    Object.entries(questions).map(([question, yes]) => [`${name} judge, ${question}`, yes]),
  );
  const asPercent = (yes) => `${Math.round(100 * yes)}%`;
  return groupedBy(answers, ([label]) => label).map((same) =>
    chip(`${same[0][0]}: ${spread(same.map(([, yes]) => yes), asPercent)}`),
  );
}

function endingNode(episodes, linkTo) {
  const [{ outcome, ending, failure, roles, signs, causes }] = episodes;
  const isScored = outcome === "solved" || outcome === "unsolved";
  const total = isScored ? "total reward" : "reward so far";
  const rewardsOf = (side) => [
    chip(`${side.role ? `${side.role}'s ` : ""}${total} ${signed(side.reward)}`, "total"),
    rewardChips([side.outcome]),
    verdictChips([side.verdicts]),
  ];
  const place = (episode) => {
    const lines = `${episode.lines.length > 1 ? "lines" : "line"} ${episode.lines.join(", ")}`;
    const link = element("a", { href: linkTo(episode) }, `episode ${episode.number}`);
    return element("span", { className: "place", title: "In episodes.jsonl" }, link, ` (${lines})`);
  };
  return box(
    "ending",
    box(
      "chips",
      chip(OUTCOME_NAMES[outcome], `outcome ${outcome}`),
      ending ? chip(ending, "warning") : null,
      causes.includes("the agent crashed") ? chip("the agent crashed", "warning") : null,
      roles.length === 1 ? rewardsOf(roles[0]) : null,
      signs.map((sign) => chip(`⚑ ${sign}`, "flag")),
      episodes.map(place),
    ),
    roles.length > 1 ? roles.map((side) => box("chips", rewardsOf(side))) : null,
    failure ? box("exception", highlighted(failure)) : null,
  );
}

function longText(text) {
  if (text.length <= FOLD_AFTER_CHARS || hasSearchedText(text)) {
    return box("text", highlighted(text));
  }
  const rest = `Show ${counted(text.length - FOLD_AFTER_CHARS, "more character")}`;
  const button = element("button", {}, rest);
  const node = box("text", text.slice(0, FOLD_AFTER_CHARS), "… ", button);
  button.onclick = () => {
    fill(node, text);
    Object.assign(node, { tabIndex: -1 }).focus({ preventScroll: true });
  };
  return node;
}

function hasSearchedText(text) {
  const wanted = address.get("text").toLowerCase();
  return wanted !== "" && text.toLowerCase().includes(wanted);
}

function highlighted(text) {
  if (!hasSearchedText(text)) return text;
  const literal = address.get("text").replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pieces = text.split(new RegExp(`(${literal})`, "i"));
  return pieces.map((piece, place) => (place % 2 ? element("mark", {}, piece) : piece));
}
