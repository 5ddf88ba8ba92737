"""Episodes and scores for a person to read. Model and file text is never taken for markup."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from mtrl.chat.actions import message_text
from mtrl.text import printable, shorten
from mtrl.types import Episode

_MAX_SHOWN_CHARS, _MAX_SHOWN_MESSAGES = 240, 18


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_jupyter=False)


def rewards_text(rewards: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:+.2f}" for name, value in rewards.items() if value) or "0"


def gain_text(result: Mapping[str, Any]) -> str:
    """What a run gained, or how two evaluated models differ. It is empty if there is neither."""
    if not (gap := result.get("gain") or result.get("difference")):
        return ""
    low, high = (100 * bound for bound in gap["interval"])
    points = f"{100 * gap['success']:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})"
    if result.get("gain"):
        return f"Success over the warm-up: {points}."
    return f"Difference in success: {points}, p = {gap['p']:.2g}."


def titled_scores(evaluation: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """One for each thinking budget of a sweep; or else the model's, and its rival's."""
    if sweep := evaluation.get("sweep"):
        return {f"budget {point['thinking_budget']}": point for point in sweep}
    scores = {str(evaluation["model"]): evaluation}
    if rival := evaluation.get("against"):
        scores[f"against {rival['model']}"] = rival
    return scores


def episode_table(episode: Episode) -> Table:
    said = Column("sample episode", overflow="fold")
    table = Table("", said, "reward", "advantage", box=box.SIMPLE_HEAD)
    turns = iter(episode.turns)
    for number, (message, is_a_turn) in enumerate(episode.sampled_messages()):
        if number == _MAX_SHOWN_MESSAGES:
            table.add_row("", f"and {len(episode.messages) - number} more messages", style="dim")
            break
        role = message["role"]
        text = printable(shorten(message_text(message), _MAX_SHOWN_CHARS))
        if is_a_turn and (turn := next(turns, None)):
            advantage = "" if turn.advantage is None else f"{turn.advantage:+.2f}"
            table.add_row(role, text, rewards_text(turn.rewards), advantage)
        elif role != "system":
            table.add_row(role, text, style="dim")
    table.add_row(
        "outcome", "solved" if episode.success else "not solved", rewards_text(episode.outcome)
    )
    return table
