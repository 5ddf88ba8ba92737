"""A default RL step of a hybrid model, beside that of another checkout.

    git worktree add ../mtrl-before b7a76ed
    python -m benchmarks.hybrid_step ../mtrl-before

The model is a random Qwen3.5 of 98M parameters. A short warm-up of all its weights teaches it the
form of search-qa's turns, and is kept in the cache. It still earns no reward, so the credit here is
arbitrary, and every turn is trained. Each side runs on one thread, and is charged processor time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mtrl

SHAPE = {
    **{"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128},
    **{"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENV, _LIMITS = "mtrl/search-qa", {"max_turn_tokens": 48, "eval_episodes": 1}
_WARMUP = {"warmup": 128, "sft_batch_size": 4, "sft_learning_rate": 1e-3, "lora_rank": 0}
_RUN = """
import json, sys, time
time.perf_counter = time.process_time
import mtrl
mtrl.train(sys.argv[1], **json.loads(sys.argv[2]))
"""


def alternating(group: Sequence[Any]) -> list[list[float]]:
    return [[(-1.0) ** number] * len(episode.turns) for number, episode in enumerate(group)]


def warmed_up(folder: Path, shape: dict[str, Any], tokenizer: Any, keys: dict[str, Any]) -> Path:
    """Only the model is kept: an earlier release would refuse this one's run."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if not folder.exists():
        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **shape)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        with TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            mtrl.train(_ENV, model=model, tokenizer=tokenizer, out=run, steps=0, **keys)
            shutil.copytree(run / "model", folder)
    return folder


def measure(checkout: Path, env_id: str, keys: dict[str, Any]) -> dict[str, float]:
    """Means over the steps."""
    env = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as out:
        keys = keys | {"out": out, "warmup": 0, "trainer": f"{__file__}:alternating"}
        command = [sys.executable, "-c", _RUN, env_id, json.dumps(keys)]
        subprocess.run(command, cwd=checkout, env=env, check=True, stdout=sys.stderr)
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "update_seconds" in line]
    names = "rollout_seconds", "update_seconds", "turns", "ratio_gap"
    means = {name: sum(step[name] for step in steps) / len(steps) for name in names}
    return {"seconds": means["rollout_seconds"] + means["update_seconds"], **means}


def main() -> None:
    from mtrl.files.cache import cache_folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--env", default=_ENV)
    parser.add_argument("--keys", type=json.loads, default={}, help="more settings, as JSON")
    arguments = parser.parse_args()
    if not (arguments.checkout / "mtrl" / "__init__.py").is_file():
        parser.error(f"{arguments.checkout} is not a checkout of mtrl")
    model = warmed_up(cache_folder() / "warmed-up" / "hybrid", SHAPE, _TOKENIZER, _LIMITS | _WARMUP)
    keys = {"model": str(model), "steps": 1, **_LIMITS, **arguments.keys}
    this = measure(Path(__file__).resolve().parents[1], arguments.env, keys)
    other = measure(arguments.checkout.resolve(), arguments.env, keys)
    speedup = other["seconds"] / this["seconds"]
    print(json.dumps({"speedup": speedup, "this": this, "other": other}, indent=2))


if __name__ == "__main__":
    main()
