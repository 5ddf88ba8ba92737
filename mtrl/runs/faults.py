"""What went wrong outside the policy: unscored episodes and tools' exceptions, by their causes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mtrl.config.commands import ModelConfig
from mtrl.errors import log_once, warn_once
from mtrl.text import shorten
from mtrl.types import Episode

_MANY_CUT_OFF = 0.2
_COMMONEST = 5
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|(?<!HTTP )\b\w*\d\w*""")
TITLES = {"failures": "Not scored", "errors": "Scored lowest", "tool_exceptions": "A tool raised"}
_Causes = list[dict[str, Any]]


def faults_in(episodes: Sequence[Episode]) -> dict[str, _Causes]:
    """A game's roles share a failure, which counts once."""
    failures = {(e.group, e.member): e.failure for e in episodes if e.failure}
    turns = (turn for episode in episodes for turn in episode.turns if not turn.copied)
    raised = (f"{tool}: {error}" for turn in turns for tool, error in turn.tool_calls if error)
    errors = {(e.group, e.member, k): cause for e in episodes for k, cause in e.errors.items()}
    return {
        "failures": _commonest((cause, 1) for cause in failures.values()),
        "errors": _commonest((cause, 1) for cause in errors.values()),
        "tool_exceptions": _commonest((cause, 1) for cause in raised),
    }


def added(first: Mapping[str, _Causes], second: Mapping[str, _Causes]) -> dict[str, _Causes]:
    return {
        kind: _commonest((c["cause"], c["count"]) for c in (*first.get(kind, ()), *second[kind]))
        for kind in second
    }


def kind_of(cause: str) -> str:
    """A cause without its numbers and quotations. The source before its first colon stays whole."""
    source, _, rest = cause.partition(":")
    return source + _PARTICULARS.sub("_", rest)


def misleads(unscored: int, total: int) -> bool:
    """Whether so many are unscored that the score says more about failures than the model."""
    return unscored > max(1, total / 10) or 2 * unscored >= total


def in_words(faults: Mapping[str, Any]) -> list[str]:
    """A line for each cause in a score, or in the faults of a run."""
    return [
        f"{title} ({fault['count']:,}×): {fault['cause']}"
        for kind, title in TITLES.items()
        for fault in faults.get(kind, ())
    ]


def is_misleading(score: Mapping[str, Any]) -> bool:
    return any(part.get("misleading") for part in (score, *score.get("by_env", {}).values()))


def warning_about(title: str, score: Mapping[str, Any]) -> list[str]:
    """What the score hides: episodes that were not scored, and code that raised."""
    if members := score.get("by_env", {}).items():
        return [line for env, part in members for line in warning_about(f"{title} on {env}", part)]
    warnings, unscored = [], score["failed_episodes"]
    if unscored:
        total = score["episodes"] + unscored
        highest = min(1.0, score["success"] + unscored / total)
        verdict = "is misleading" if score.get("misleading") else "may be too low"
        causes = (f" The commonest cause: {f['cause']}" for f in score.get("failures", ())[:1])
        warnings.append(
            f"{title} {verdict}, because {unscored:,} of its {total:,} episodes were not scored. "
            f"Success could be anywhere from {score['success']:.0%} to {highest:.0%}."
            + "".join(causes)
        )
    if timed_out := score.get("timed_out_episodes"):
        warnings.append(f"{title} counts {timed_out:,} episodes as lost in which a tool timed out.")
    if errors := score.get("errors"):
        count = sum(error["count"] for error in errors)
        warnings.append(
            f"{title} includes {count:,} error{'s' * (count > 1)} on the model's output, which got "
            f"the lowest reward. The commonest: {errors[0]['cause']}"
        )
    return warnings


def warning_about_training(faults: Mapping[str, _Causes]) -> list[str]:
    serious = {kind: causes for kind, causes in faults.items() if kind != "tool_exceptions"}
    return [f"In training: {line}" for line in in_words(serious)]


def note_cut_off_turns(episodes: Iterable[Episode], config: ModelConfig) -> bool:
    """Whether so many turns reached their limit that the user has now been told."""
    turns = ((e, turn) for e in episodes for turn in e.turns if not turn.copied)
    cut = [
        turn.stop == "token_limit"
        # An outside agent may ask for a short turn itself.
        and ("crash_rate" not in episode.metrics or len(turn.ids) >= config.max_turn_tokens)
        for episode, turn in turns
    ]
    if is_many := sum(cut) > _MANY_CUT_OFF * len(cut):
        warn_once(
            f"Warning: {sum(cut)} of {len(cut)} turns were cut off by a token limit. Raise "
            f"max_turn_tokens from {config.max_turn_tokens}, or give a model that thinks a "
            "thinking_budget."
        )
    return is_many


def with_warnings_logged(result: dict[str, Any]) -> dict[str, Any]:
    """The command line shows them below its table; a program might not look for them."""
    for warning in result["warnings"]:
        log_once(f"Warning: {warning}")
    return result


def _commonest(counts: Iterable[tuple[str, int]]) -> _Causes:
    """Each kind of cause is shown by its first example."""
    totals, examples = Counter[str](), dict[str, str]()
    for cause, count in counts:
        totals[kind := kind_of(cause)] += count
        examples.setdefault(kind, cause)
    return [
        {"cause": shorten(examples[k], 500), "count": n} for k, n in totals.most_common(_COMMONEST)
    ]
