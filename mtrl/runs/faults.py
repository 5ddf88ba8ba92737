"""What went wrong outside the policy: unscored episodes and tools' exceptions, by their causes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mtrl.config import ModelConfig
from mtrl.text import shorten
from mtrl.types import Episode

_MANY_CUT_OFF = 0.2
_COMMONEST = 5
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|(?<!HTTP )\b\w*\d\w*""")
_Causes = list[dict[str, Any]]


def faults_in(episodes: Sequence[Episode]) -> dict[str, _Causes]:
    """A game's roles share a failure, which counts once."""
    failures = {(e.group, e.member): e.failure for e in episodes if e.failure}
    turns = (turn for episode in episodes for turn in episode.turns if not turn.copied)
    raised = (f"{tool}: {error}" for turn in turns for tool, error in turn.tool_calls if error)
    return {
        "failures": _commonest((cause, 1) for cause in failures.values()),
        "tool_exceptions": _commonest((cause, 1) for cause in raised),
    }


def added(first: Mapping[str, _Causes], second: Mapping[str, _Causes]) -> dict[str, _Causes]:
    return {
        kind: _commonest((c["cause"], c["count"]) for c in (*first.get(kind, ()), *second[kind]))
        for kind in second
    }


def kind_of(cause: str) -> str:
    """Without its numbers and what it quotes. What stands before its first colon names a source."""
    source, _, rest = cause.partition(":")
    return source + _PARTICULARS.sub("_", rest)


def misleads(unscored: int, total: int) -> bool:
    """Episodes seldom fail at random, so a mean over the rest is biased."""
    return unscored > max(1, total / 10) or 2 * unscored >= total


def in_words(faults: Mapping[str, Any]) -> list[str]:
    """A line for each cause in a score, or in the faults of a run."""
    titles = {"failures": "Not scored", "tool_exceptions": "A tool raised"}
    return [
        f"{title} ({own['count']:,}×): {own['cause']}"
        for kind, title in titles.items()
        for own in faults.get(kind, ())
    ]


def warning_about(title: str, score: Mapping[str, Any]) -> list[str]:
    """None, unless so many of its episodes are unscored that the score misleads."""
    scored, unscored = score["episodes"], score["failed_episodes"]
    if not misleads(unscored, total := scored + unscored):
        members = score.get("by_env", {}).items()
        return [line for name, own in members for line in warning_about(f"{title} on {name}", own)]
    solved = score["success"] * scored
    cause = "".join(
        f" The commonest cause: {own['cause']}" for own in score.get("failures", ())[:1]
    )
    return [
        f"{title} is misleading, because {unscored:,} of its {total:,} episodes were not scored. "
        f"Success could be anywhere from {solved / total:.0%} to {(solved + unscored) / total:.0%}."
        + cause
    ]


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
        logging.getLogger("mtrl").warning(
            "Warning: %d of %d turns were cut off by a token limit. Raise max_turn_tokens from %d, "
            "or give a model that thinks a thinking_budget.",
            *(sum(cut), len(cut), config.max_turn_tokens),
        )
    return is_many


def with_warnings_logged(result: dict[str, Any]) -> dict[str, Any]:
    """The command line shows them below its table; a program might not look for them."""
    for warning in result["warnings"]:
        logging.getLogger("mtrl").warning("Warning: %s", warning)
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
