"""Whole steps and a whole run."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import mtrl
from benchmarks.gpu_parts.models import DEVICE, ON_A_GPU, VOCABULARY, random_model, word_tokenizer
from benchmarks.speed.jobs import Figures, Keys, take_step
from benchmarks.speed.summary import summarise
from benchmarks.speed.trl_settings import ROWS

_LEAST_GAIN = 0.1
# In a backward pass: twice as many would fill 80 GB.
_TRL_ROWS = {"0.5B": 16, "hybrid": 8, "mamba": 4}


def step_beside_trl(size: str) -> Figures:
    """8 groups of 8 scripted episodes of 4 turns. TRL uses `generate`."""
    if not find_spec("trl"):
        return {"skipped": "TRL is not installed"}
    unit = 50 if ON_A_GPU else 4
    options = {"vocabulary": VOCABULARY, "opening_words": 8 * unit, "words": 3 * unit}
    with TemporaryDirectory() as folder:
        # transformers would give a Qwen2 folder Qwen's own kind of tokenizer.
        random_model(size, "llama").save_pretrained(folder)
        word_tokenizer(VOCABULARY).save_pretrained(folder)
        keys: Keys = {"model": folder, "device": DEVICE.type, "options": options}
        keys |= {"tool_format": "tags"}  # its tokenizer can write no call
        keys |= {"tasks_per_step": 8, "group_size": 8, "max_turn_tokens": unit}
        sides = [take_step("speed/scripted", keys, trl) for trl in (None, {ROWS: _TRL_ROWS[size]})]
    result = summarise(sides[:1], sides[1:])
    shown = ("rollout_seconds", "update_seconds", "turns", "tokens", "peak_memory_mb")
    return {name: result[name] for name in ("speedup", "memory_ratio")} | {
        side: {name: result[side][name] for name in shown} for side in ("mtrl", "trl")
    }


def tiny_learns() -> Figures:
    with TemporaryDirectory() as folder:
        keys: Keys = {"model": "tiny", "device": DEVICE.type, "sampler": "local"}
        scores = mtrl.train("mtrl/search-qa", out=Path(folder, "run"), **keys)["scores"]
    before, after = (scores[stage]["success"] for stage in ("warmup", "final"))
    verdict = {} if after - before >= _LEAST_GAIN else {"error": "it gained under 10 points"}
    return {"success_before": before, "success_after": after, **verdict}
