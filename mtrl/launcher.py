"""What `torchrun` or `accelerate launch` told this process, known before torch is imported."""

import os


def rank_count() -> int:
    """Some clusters set WORLD_SIZE for every process, and so it does not count alone."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    return int(os.environ["WORLD_SIZE"]) if launched else 1


def is_first_rank() -> bool:
    return rank_count() == 1 or int(os.environ["RANK"]) == 0


def asks_for_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
