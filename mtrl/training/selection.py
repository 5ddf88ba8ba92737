"""Which weights `model/` gets: the last, the best on validation, or earlier ones.

It is never clearly worse than the weights that the run began with. They meet on training tasks, so
held-out tasks choose nothing.
"""

import logging
from collections.abc import Sequence

from mtrl.evaluation.scores import leading, paired_gain, scores_of
from mtrl.evaluation.stats import sign_flip_test
from mtrl.rollouts.tasks import TaskSource
from mtrl.runs.checkpoints import Fallback, RunState
from mtrl.training.record import RunRecord, WeightsName
from mtrl.training.scoring import Scorer

ROUND = 32
_FEWEST_TASKS, _MOST_TASKS = 16, 96
_CLEAR, _BEYOND_DOUBT = 0.1, 0.01  # p-values, after the last round and before it
_SIGNIFICANT = 0.05


def validate(record: RunRecord, scorer: Scorer, tasks: Sequence[int]) -> float:
    envs = record.trainer.collector.envs
    score = scores_of(scorer.play(envs, tasks, "validate", shows_progress=False))
    record.log(scorer.as_metrics(score, "validation"))
    line = "step %3d  validation success %.0f%%"
    logging.getLogger("mtrl").info(line, record.state.steps, 100 * score["success"])
    return float(score["success"])


def take_the_best_on_validation(record: RunRecord, scorer: Scorer, tasks: Sequence[int]) -> None:
    """The last weights win a tie. They stay out of `best`, as the run may be taken further."""
    state = record.state
    if tasks and state.best:
        if state.chosen_steps is None:
            is_best = validate(record, scorer, tasks) >= state.best.score
            state.chosen_steps = state.steps if is_best else state.best.steps
        if state.chosen_steps != state.steps:
            record.load_weights("best")


def find_fallback(record: RunRecord, scorer: Scorer) -> Fallback | None:
    """Tasks are added a round at a time, and only while some earlier weights are ahead."""
    state, config, collector = record.state, record.trainer.config, record.trainer.collector

    def solve(tasks: Sequence[int], title: str) -> list[bool]:
        episodes = leading(scorer.play(collector.envs, tasks, f"check {title}"))
        return [episode.success and not episode.failure for episode in episodes]

    def solved_by(name: WeightsName, tasks: Sequence[int], title: str) -> list[bool]:
        with record.with_weights(name):
            return solve(tasks, f"{name} {title}")

    # They come next in the run's order, so it has not trained on them if that can be helped.
    order = TaskSource(collector.envs, config.seed, collector.set_aside, None)
    count = min(max(config.eval_episodes, _FEWEST_TASKS), _MOST_TASKS)
    tasks = list(dict.fromkeys(order.take(state.steps * config.tasks_per_step, count)))
    earlier: dict[WeightsName, list[bool]] = {}
    if state.steps and state.chosen_steps != 0:
        earlier["warmup"] = []
    if state.warmup_steps and record.ranks.once(record.checkpoint_of("base").exists):
        earlier["base"] = []
    last: list[bool] = []
    while earlier and len(last) < len(tasks):
        some, title = tasks[len(last) :][:ROUND], str(len(last))
        last += solve(some, f"last {title}")
        if all(last):
            return None
        for name, solved in earlier.items():
            solved += solved_by(name, some, title)
        earlier = {name: solved for name, solved in earlier.items() if sum(solved) > sum(last)}
        if any(_p_value(solved, last) < _BEYOND_DOUBT for solved in earlier.values()):
            break
    better = {
        name: sum(solved) for name, solved in earlier.items() if _p_value(solved, last) < _CLEAR
    }
    if not better:
        return None
    if state.best and state.best.steps:
        better["best"] = sum(solved_by("best", tasks[: len(last)], "all"))
    name = max(better, key=better.__getitem__)
    return Fallback(weights=name, tasks=len(last), solved=better[name], solved_at_the_end=sum(last))


def in_words(state: RunState) -> str:
    """Which weights `model/` holds."""
    if not state.fallback:
        return "at the end"
    if state.fallback.weights == "best" and state.best:
        return f"after step {state.best.steps}"
    is_warmed_up = state.fallback.weights == "warmup" and state.warmup_steps
    return "after the warm-up" if is_warmed_up else "from before any training"


def warning_about_fallback(record: RunRecord) -> list[str]:
    if not (fallback := record.state.fallback):
        return []
    return [
        f"Training made the model worse, so model/ holds the weights {in_words(record.state)}. "
        f"They solved {fallback.solved} of {fallback.tasks} training tasks, and the last ones "
        f"{fallback.solved_at_the_end}. `mtrl export {record.run.path} --checkpoint last` gives "
        "those."
    ]


def warning_about_decline(record: RunRecord) -> list[str]:
    """If the final score is below an earlier one beyond chance, which takes at least six tasks."""
    state, config = record.state, record.trainer.config
    # With validation, the best weights are the very ones that have just scored worse.
    best = record.checkpoint_of("warmup" if config.validate_every else "best")
    for stage, better in (("warmup", best), ("base", config.model)):
        gain = stage in state.solved and paired_gain(state.solved[stage], state.solved["final"])
        if gain and gain["success"] < 0 and gain["p"] < _SIGNIFICANT:
            before, after = state.scores[stage]["success"], state.scores["final"]["success"]
            return [
                f"The run ended clearly worse than it began: success fell from {before:.1%} to "
                f"{after:.1%}. Use {better} in place of model/, and try a lower learning rate."
            ]
    return []


def _p_value(earlier: Sequence[bool], last: Sequence[bool]) -> float:
    return sign_flip_test([a - b for a, b in zip(earlier, last, strict=True)])
