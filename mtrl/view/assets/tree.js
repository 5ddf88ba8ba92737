// Episodes share a node for as long as they said and heard the same.
function episodeTree(episodes) {
  const sizes = episodes.flatMap((e) => e.turns.map((turn) => Math.abs(turn.advantage ?? 0)));
  const scale = sizes.reduce((most, size) => Math.max(most, size), 1e-9);
  const root = box("tree");
  const waiting = [[root, episodes, 0]];
  while (waiting.length) {
    const [parent, own, depth] = waiting.pop();
    const paths = [...Map.groupBy(own, (e) => JSON.stringify(
      depth < e.turns.length ? [e.turns[depth].text, e.turns[depth].replies] : [e.outcome, e.ending])).values()];
    for (const path of paths) {
      const home = paths.length > 1 ? parent.appendChild(box("branch")) : parent;
      if (depth < path[0].turns.length) {
        home.append(...turnNodes(path.map((e) => e.turns[depth]), scale));
        waiting.push([home, path, depth + 1]);
      } else {
        home.append(endingNode(path));
      }
    }
  }
  return root;
}

function turnNodes(turns, scale) {
  const [turn] = turns;
  const given = turns.map((own) => own.advantage).filter((advantage) => advantage !== null);
  const mean = given.reduce((sum, advantage) => sum + advantage, 0) / (given.length || 1);
  const [least, most] = [Math.min(...given), Math.max(...given)];
  const range = most - least > 0.005 ? ` (${signed(least)} to ${signed(most)})` : "";
  const node = box("turn", box("said", turn.text), box("chips",
    given.length ? chip(`advantage ${signed(mean)}${range}`, "strong") : [],
    turns.length > 1 ? chip(`× ${turns.length}`) : [], rewardChips(turn.rewards), verdictChips(turn.verdicts)));
  node.style.background = `rgb(var(${mean < 0 ? "--down" : "--up"}) / ${(0.32 * Math.abs(mean)) / scale})`;
  return [node, ...turn.replies.map((reply) => box("reply", reply))];
}

function endingNode(episodes) {
  const [episode] = episodes;
  const ending = episode.ending === "terminated" ? [] : chip(episode.ending.replaceAll("_", " "));
  const verdict = episode.success ? chip("solved", "strong solved") : chip("not solved", "strong");
  return box("chips ending", episode.ending === "segment" ? [] : verdict, ending,
    rewardChips(episode.outcome), verdictChips(episode.verdicts), episode.signs.map((sign) => chip(`⚑ ${sign}`, "flag")),
    element("span", { className: "faint" }, `line ${episodes.map((e) => e.line).join(", ")}`));
}

const rewardChips = (rewards) =>
  Object.entries(rewards).filter(([, value]) => value).map(([part, value]) => chip(`${part} ${signed(value)}`));

const verdictChips = (verdicts) =>
  Object.entries(verdicts).flatMap(([part, own]) =>
    Object.entries(own).map(([question, yes]) => chip(`${part} judge, ${question}: ${Math.round(100 * yes)}%`)));
