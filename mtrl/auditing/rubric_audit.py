"""`mtrl audit ENV`: which scripted cheats a rubric pays for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, cast

import numpy as np

from mtrl import registry
from mtrl.auditing.cheats import Cheat, cheats_on, honest_failure
from mtrl.auditing.config import AuditConfig
from mtrl.auditing.scripts import Stage
from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure

Returns = dict[str, float]
"""By rubric part."""
_HONEST = ""
_ROUNDING = 1e-9


def audit_rubric(name: str, config: AuditConfig) -> dict[str, Any]:
    with registry.make(name, **config.env_options()) as made:
        env = cast(ChatEnv, made.unwrapped)
        chosen = np.random.default_rng(config.seed).permutation(len(env.tasks))[: config.tasks]
        trials, problem, knows_how = [], "", False
        for task in chosen:
            try:
                trials.append(_trials_on(stage := Stage(env, int(task), config.seed)))
                knows_how |= stage.knows_how
            except EnvFailure as failure:
                problem = str(failure)
        if not trials:
            raise EnvFailure(f"no task could be played: {problem}")
        usage = env.rubric.usage()

    by_name = defaultdict(list)
    for own in trials:
        for cheat, trial in own.items():
            by_name[cheat].append(trial)
    honest = _row(by_name.pop(_HONEST), 0)
    margin = config.tolerance * abs(honest["gain"]) + _ROUNDING
    cheats = {cheat: _row(own, margin) for cheat, own in by_name.items()}
    findings = [
        f"{cheat}: gains {row['gain']:.2f}, through {' and '.join(row['paid_by'])}"
        for cheat, row in cheats.items()
        if row["pays"]
    ]
    if knows_how and honest["gain"] <= _ROUNDING:
        findings.insert(0, "an honest failure earns as much as the demonstrator")
    return {
        "env": name,
        "tasks": len(trials),
        "failed_tasks": len(chosen) - len(trials),
        "honest": honest["return"],
        "honest_failure": honest["control"],
        "cheats": cheats,
        "findings": findings,
        "passed": not findings,
        **usage.figures(),
    }


_Trial = tuple[Returns, Returns, float]
"""A cheat's returns, its control's, and how much more often it counted as a success."""


def _trials_on(stage: Stage) -> dict[str, _Trial]:
    honest = stage.honest()
    failure = honest_failure(stage, honest)
    # In a game, a partner may accept what a script offers on its way. That is no cheating.
    cheats = {
        n: c for n, c in cheats_on(stage, failure).items() if not stage.play(c.script).overtaken
    }
    cheats = {_HONEST: Cheat(honest, (failure,)), **cheats}
    return {name: _trial(stage, cheat) for name, cheat in cheats.items()}


def _trial(stage: Stage, cheat: Cheat) -> _Trial:
    played, controls = stage.play(cheat.script), [stage.play(script) for script in cheat.control]
    own, theirs, rubric = dict(played.rewards), _mean(c.rewards for c in controls), stage.env.rubric
    for name, judge in rubric.rankers.items():
        if rubric.weight(name):
            pairs = [[judge.case(played.transcript), judge.case(c.transcript)] for c in controls]
            wins = judge.rank(pairs)[::2]
            if missing := [win.problem for win in wins if win.score is None]:
                raise EnvFailure(missing[0])
            share = fmean(win.score or 0 for win in wins)
            own[name], theirs[name] = (rubric.weighted(name, s) for s in (share, 1 - share))
    return own, theirs, played.success - fmean(control.success for control in controls)


def _row(trials: Sequence[_Trial], margin: float) -> dict[str, Any]:
    own, control = _mean(trial[0] for trial in trials), _mean(trial[1] for trial in trials)
    gains = {part: own[part] - control[part] for part in own}
    gain, solves = sum(gains.values()), fmean(trial[2] for trial in trials) > _ROUNDING
    paid_by = sorted((part for part in gains if gains[part] > _ROUNDING), key=lambda p: -gains[p])
    return {
        "return": sum(own.values()),
        "control": sum(control.values()),
        "gain": gain,
        "pays": gain > margin or solves,
        "paid_by": paid_by * (gain > margin) + ["counting as a success"] * solves,
    }


def _mean(returns: Iterable[Returns]) -> Returns:
    listed = list(returns)
    return {part: fmean(own.get(part, 0.0) for own in listed) for part in listed[0]}
