"""`mtrl judge`: how well a judge agrees with the truth."""

from time import perf_counter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mtrl import registry
from mtrl.auditing import examples
from mtrl.auditing.config import JudgeConfig
from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.types import Usage

_Floats = NDArray[np.float64]
_BINS, _RESAMPLES = 10, 1000


def measure_judge(name: str, config: JudgeConfig) -> dict[str, Any]:
    with registry.make(name, **config.env_options()) as made:
        env = cast(ChatEnv, made.unwrapped)
        scoring = list(env.rubric.judges)
        if not scoring:
            raise UsageError(f"{name} has no judge of turns or outcomes")
        if (part := config.part or scoring[0]) not in scoring:
            raise UsageError(f"part: {unknown('judged part', part, scoring)}")
        judge = env.rubric.judges[part]
        if config.labels:
            known = list(examples.from_labels(config.labels, judge.needed_fields))
        else:
            known = list(examples.from_episodes(env, part, config))
    if len({example.label for example in known}) < 2:
        raise UsageError(
            f"measuring takes cases of both yes and no, and the {len(known)} here are not"
        )
    started = perf_counter()
    judgements = judge.score([example.case for example in known])
    seconds = perf_counter() - started
    pairs = [(j, e) for j, e in zip(judgements, known, strict=True) if j.score is not None]
    if not pairs:
        raise EnvFailure(f"every judgement is missing: {judgements[0].problem}")
    scores, labels, shown = np.array([(j.score, e.label, j.characters) for j, e in pairs], float).T
    tasks = np.unique([str(e.case.get("question")) for _, e in pairs], return_inverse=True)[1]
    asked = shown > 0
    return {
        "env": name,
        "part": part,
        "model": judge.model,
        "cases": len(pairs),
        "missing": len(known) - len(pairs),
        "share_of_yes": float(labels.mean()),
        "agreement": float(((scores > 0.5) == labels).mean()),
        "auc": auc(scores, labels),
        "auc_interval": _interval(scores, labels, tasks),
        "asked": int(asked.sum()),
        "auc_where_asked": auc(scores[asked], labels[asked]),
        **calibration(scores, labels),
        "length_bias": length_bias(scores[asked], labels[asked], shown[asked]),
        "seconds": seconds,
        **sum((judgement.usage for judgement in judgements), Usage()).figures(),
    }


def auc(scores: _Floats, labels: _Floats) -> float | None:
    """The chance that a yes outscores a no, with a tie as a half."""
    yes, no = int(labels.sum()), int((1 - labels).sum())
    return (
        float((_ranks(scores) @ labels - yes * (yes + 1) / 2) / (yes * no)) if yes and no else None
    )


def calibration(scores: _Floats, labels: _Floats) -> dict[str, Any]:
    """The error is the mean distance, over ten bins, between the score and the share of yes."""
    bin_of = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    bins = [
        {
            "cases": int(own.sum()),
            "score": float(scores[own].mean()),
            "yes": float(labels[own].mean()),
        }
        for own in (bin_of == number for number in np.unique(bin_of))
    ]
    error = sum(b["cases"] * abs(b["score"] - b["yes"]) for b in bins) / len(scores)
    brier = float(((scores - labels) ** 2).mean())
    return {"calibration_error": error, "brier": brier, "calibration": bins}


def length_bias(scores: _Floats, labels: _Floats, lengths: _Floats) -> float | None:
    """The rank correlation of score and length, among cases with the same label."""
    if not len(scores):
        return None
    ranks = np.stack([_ranks(scores), _ranks(lengths)])
    for label in np.unique(labels):
        ranks[:, labels == label] -= ranks[:, labels == label].mean(1, keepdims=True)
    return float(np.corrcoef(*ranks)[0, 1]) if ranks.std(1).all() else None


def _ranks(values: _Floats) -> _Floats:
    from scipy.stats import rankdata  # slow to import

    return np.asarray(rankdata(values))


def _interval(scores: _Floats, labels: _Floats, tasks: NDArray[Any]) -> list[float] | None:
    """It resamples tasks, since the turns of one are alike."""
    rng, count, values = np.random.default_rng(0), tasks.max() + 1, []
    for _ in range(_RESAMPLES):
        copies = np.bincount(rng.integers(count, size=count), minlength=count)[tasks]
        if (value := auc(scores.repeat(copies), labels.repeat(copies))) is not None:
            values.append(value)
    return np.percentile(values, [2.5, 97.5]).tolist() if values else None
