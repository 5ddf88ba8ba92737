// The chosen group: all its episodes, one of them, its tokens, or its task early and late.

const OUTCOME_MARKS = { solved: "✓", unsolved: "✗", unscored: "!", unfinished: "…" };

async function showDetail(run) {
  const section = byId("detail");
  const { chosen } = run;
  if (!chosen) {
    const text = whyNoGroup(run);
    if (hasChanged(section, text)) fill(section, text ? box("pane card faint", text) : null);
    return;
  }
  const sameTask = run.groups.filter(
    ({ task, env, title }) => task === chosen.task && env === chosen.env && title === chosen.title,
  );
  // The warm-up's group shows how much of the change came before RL.
  const warmedUp = sameTask.filter(({ phase }) => phase === "warmup").slice(-1);
  const pair = sameTask.length > 1 ? distinct([sameTask[0], ...warmedUp, sameTask.at(-1)]) : null;
  const groups = pair && address.get("view") === "pair" ? pair : [chosen];
  if (!hasChanged(section, [run.name, run.epoch, groups, Boolean(pair), location.hash])) return;
  const panes = await Promise.all(groups.map((group) => paneOf(run, group, groups, pair))).catch(
    (error) => {
      hasChanged(section, null); // so that it is asked for again
      throw error;
    },
  );
  fill(section, panes);
}

function whyNoGroup({ groups, progress, number }) {
  const wanted = address.get("group");
  if (number < 0) return "";
  if (progress < 1) return "The episodes are still being read.";
  if (wanted) return `The group ${wanted} is not in this ${embedded ? "file" : "run"}.`;
  return groups.length ? "No group passes these filters." : "No episodes are stored here.";
}

async function paneOf(run, group, shownGroups, pair) {
  const episodes = await source.group(run.number, group.id);
  const isAlone = shownGroups.length === 1;
  const here = { ...NO_GROUP, run: run.name, group: group.name };
  const linkTo = (episode, view) => address.with({ ...here, episode: episode?.number, view });
  const asked = episodes.find((episode) => String(episode.number) === address.get("episode"));
  const episode = isAlone && (episodes.length === 1 ? episodes[0] : asked);
  const showsTokens = Boolean(episode) && address.get("view") === "tokens";
  const answers = distinct(episodes.flatMap((member) => member.answers));

  const tabs = isAlone
    ? episodeTabs(episodes, episode, showsTokens, linkTo)
    : tab(`only-${group.id}`, "Only this group", linkTo(null));
  const pairName = run.summary.is_an_evaluation ? "Side by side" : "Early and late";
  const actions = box(
    "actions",
    isAlone && pair ? tab("pair", pairName, linkTo(null, "pair")) : null,
    copyLinkButton(group, linkTo(episode || null, address.get("view"))),
  );
  const body = showsTokens
    ? tokensNode(await source.tokens(run.number, group.id, episode.number))
    : episodeTree(episode ? [episode] : episodes, linkTo);
  return box(
    "pane card",
    element("h2", {}, group.title),
    box("facts faint", joined(whenOf(group), group.env, `task ${group.task}`, tallyOf(group))),
    answers.length ? box("answers", span("label", "Right answer"), answers.map(answerNode)) : null,
    element("nav", { className: "row", ariaLabel: "Views of this group" }, tabs, actions),
    body,
    episode && !showsTokens ? metricsNode(episode.metrics) : null,
  );
}

const answerNode = (answer) => span("answer", highlighted(answer));

function tab(id, label, href, isCurrent = false) {
  return element("a", { id, href, className: "tab", ariaCurrent: String(isCurrent) }, label);
}

function episodeTabs(episodes, chosen, showsTokens, linkTo) {
  const view = showsTokens ? "tokens" : "";
  const tabOf = (episode) => {
    const { number, outcome, causes } = episode;
    const label = `${number} ${OUTCOME_MARKS[outcome]}`;
    const link = tab(`episode-${number}`, label, linkTo(episode, view), episode === chosen);
    link.title = link.ariaLabel = joined(`Episode ${number}`, OUTCOME_NAMES[outcome], ...causes);
    return link;
  };
  const all = tab("all", `All ${episodes.length}`, linkTo(null), !chosen);
  const episode = chosen || episodes[0];
  return [
    episodes.length > 1 ? box("tabs", all, episodes.map(tabOf)) : null,
    box(
      "tabs",
      tab("as-text", "Text", linkTo(chosen || null), !showsTokens),
      tab("as-tokens", "Tokens", linkTo(episode, "tokens"), showsTokens),
    ),
  ];
}

function copyLinkButton(group, hash) {
  const button = element("button", { id: `copy-${group.id}` }, "Copy link");
  button.onclick = async () => {
    const link = new URL(hash, location.href).href;
    try {
      await navigator.clipboard.writeText(link);
      setText(button, "Copied");
    } catch {
      prompt("The link to this group:", link);
    }
  };
  return button;
}

function metricsNode(metrics) {
  const entry = ([name, value]) =>
    `${name.replaceAll("_", " ")} ${value === null ? "not finite" : plainNumber(value, 4)}`;
  const entries = Object.entries(metrics).map(entry);
  return entries.length ? box("metrics faint", `Metrics: ${joined(...entries)}`) : null;
}

function tokensNode({ note, turns }) {
  const advantages = turns.flatMap((turn) => turn.tokens.map((token) => Math.abs(token[2] ?? 0)));
  const largest = most([1e-9, ...advantages]);
  const isTrained = (turn, token) => !turn.untrained && token.length > 1;
  const imitated = sum(turns.map((turn) => turn.expert.length));
  const trained = sum(turns.map((turn) => turn.tokens.filter((t) => isTrained(turn, t)).length));
  const total = imitated + sum(turns.map((turn) => turn.prompt_tokens + turn.tokens.length));
  const tokenNode = (turn, token) => {
    const [text, logprob, advantage] = token;
    const node = span(isTrained(turn, token) ? "token trained" : "token", text);
    const facts = [`probability ${percent(Math.exp(logprob), 3)}`];
    if (advantage !== null) facts.push(`advantage ${signed(advantage)}`);
    node.title = token.length > 1 ? joined(...facts) : "not sampled";
    if (isTrained(turn, token)) node.style.background = advantageColour(advantage, largest);
    return node;
  };
  const turnTokens = (turn) => {
    const heading = joined(
      `Turn ${turn.number}`,
      turn.role,
      `${counted(turn.prompt_tokens, "token")} read${turn.new_context ? " in a new context" : ""}`,
      turn.untrained && `not trained: ${turn.untrained}`,
    );
    const sampled = turn.tokens.map((token) => tokenNode(turn, token));
    const expert = turn.expert.map((text) => span("token trained", text));
    return [
      box("label", heading),
      box("text", span("prompt", turn.prompt), sampled),
      expert.length ? [box("label", "The expert's turn"), box("text", expert)] : null,
    ];
  };
  const share = `${whole(trained + imitated)} of ${counted(total, "token")}`;
  const count = `${share} were trained, shown underlined.`;
  const intro = element("p", { className: "faint" }, turns.length ? `${count} ` : null, note);
  return box("tokens", intro, turns.map(turnTokens));
}
