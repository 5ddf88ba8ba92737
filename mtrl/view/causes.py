"""What went wrong in an episode, in labels that are few enough to filter by."""

from mtrl.types import AGENT, Episode

LIMITS = {
    "turn_limit": "reached the turn limit",
    "turn_tokens": "reached max_turn_tokens",
    "episode_tokens": "reached max_episode_tokens",
    "context_tokens": "filled the context",
    "seconds": "ran out of time",
    "cost": "reached max_episode_cost",
}
_MAX_SOURCE_CHARS = 60


def causes_in(record: Episode) -> set[str]:
    causes = set()
    for turn in record.turns:
        if turn.stop == "token_limit":
            causes.add("a turn was cut off")
        elif turn.invalid:
            causes.add("invalid turn")
        causes.update(f"{tool} raised {_source(error)}" for tool, error in turn.tool_calls if error)
    causes.update(f"{source} raised" for source in record.errors if source != AGENT)
    if record.failure:
        causes.add(f"not scored: {_source(record.failure)}")
    elif record.ending in LIMITS:
        causes.add(LIMITS[record.ending])
    elif record.metrics.get("crash_rate"):
        causes.add("the agent crashed")
    elif record.ending == "terminated" and not record.success:
        causes.add("ended without success")
    return causes


def _source(error: str) -> str:
    return error.partition(":")[0][:_MAX_SOURCE_CHARS]
