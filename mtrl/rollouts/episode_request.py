"""What a session is asked to play, and from where."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mtrl.rollouts.host import Observation
from mtrl.rollouts.limits import EpisodeUsage
from mtrl.rollouts.pool import Member
from mtrl.rollouts.role_chat import Chat


@dataclass(frozen=True)
class Snapshot:
    """An episode just before a turn: all that another needs to go on from there."""

    env: Any
    chats: dict[str, Chat]
    spent: EpisodeUsage
    observation: Observation
    """With the role's whole chat, and the whole transcript."""
    member: int


@dataclass(frozen=True)
class EpisodeRequest:
    env: Member
    task: int
    """Its number within that environment."""
    group: int
    member: int
    env_seed: int
    seed: np.random.SeedSequence
    temperature: float = 1.0
    journal: Path | None = None
    snapshot: Snapshot | None = None
    """Where it branches off; None for the task's beginning."""
    keeps_snapshots: bool = False
    segments_emitted: int = 0
    """On resuming: the segments that were trained on already, and are only replayed."""
    asks_the_expert: bool = False
    """Whether each turn also records what the expert would have done."""
    prefix: Sequence[str] = ()
    """Actions that stand in for the first turns."""
    is_the_experts: bool = False
    """Whether the expert takes all turns after the `prefix`, as a demonstration."""
