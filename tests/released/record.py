"""Records what a release stores, for the tests beside this file. It uses public names only.

git worktree add ../release 510e928
PYTHONPATH=../release:tests/helpers python tests/released/record.py tests/released/510e928
"""

import json
import shutil
import sys
import tarfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import coin_env
import gymnasium as gym
import torch

import mtrl

COIN, GAME, PLACEHOLDER = "test/coin", "test/signals", "STORED_HERE"
KEYS = {
    "warmup": 0,
    "steps": 1,
    "tasks_per_step": 3,
    "updates_per_step": 2,
    "eval_episodes": 2,
    "max_turn_tokens": 32,
    "lora_rank": 1,
    "learning_rate": 1e-3,
    "device": "cpu",
}
PPO = {"trainer": "mt-ppo", "bootstrap": False}  # 510e928 bootstraps past the turn limit
for bundles in ("coin.yaml", "signals.yaml"):
    mtrl.register(Path(coin_env.__file__).with_name(bundles))


def episodes_of(run):
    """Tokens and messages as checksums, and the numbers in the order of the log."""
    episodes = []
    for episode in map(json.loads, (run / "episodes.jsonl").read_text().splitlines()):
        turns = episode["turns"]
        tokens = [[turn[key] for key in ("prompt_ids", "ids", "stop", "copied")] for turn in turns]
        exact = [episode[key] for key in ("phase", "step", "task_id", "role", "ending", "success")]
        exact += [zlib.crc32(json.dumps(part).encode()) for part in (tokens, episode["messages"])]
        numbers = list(episode["outcome"].values())
        for turn in turns:
            numbers += [*turn["rewards"].values(), turn["advantage"] or 0, sum(turn["logprobs"])]
        episodes.append({"exact": exact, "numbers": [round(number, 5) for number in numbers]})
    return episodes


def make_model(scratch):
    """It mostly keeps the format of both tasks."""
    from tiny_models import save_model

    chats, game, coin = [], gym.make(GAME, partners={}).unwrapped, gym.make(COIN).unwrapped
    for number in range(100):
        for env in (game, coin):
            env.reset(seed=number, options={"task": number // 2})
            messages, *_, info = [env.step(env.demonstrate()) for _ in range(2)][-1]
            chats += info.get("chats", {"": messages}).values()
    (scratch / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    keys = {"lora_rank": 0, "sft_learning_rate": 8e-3, "sft_batch_size": 8, "eval_episodes": 1}
    keys |= {"demos": scratch / "chats.jsonl", "warmup": 0, "steps": 260, "average_weights": True}
    model = save_model(scratch / "random", initializer_range=0.1)
    mtrl.train(COIN, trainer="sft", model=model, out=scratch / "sft", **keys)
    return scratch / "sft" / "model"


def store(model, folder):
    keys = KEYS | {"model": model, "steps": 2}
    mtrl.train(COIN, out=folder / "run", **keys | PPO | {"kl_coef": 0.1, "average_weights": True})
    mtrl.train(COIN, out=folder / "segments", **keys | {"segment_turns": 1, "steps": 1})
    mtrl.train(GAME, out=folder / "game", **keys | {"partner_pool": 2, "pool_every": 1})
    mtrl.evaluate(COIN, model=model, out=folder / "eval", episodes=4, temperature=1, device="cpu")
    budget = {"trainers": "mt-grpo,grpo", "seeds": 1, "rates": 1, "scorings": 1, "workers": 1}
    mtrl.compare(COIN, out=folder / "comparison", **keys | budget)
    for path in folder.rglob("*"):
        if path.suffix in (".png", ".lock"):
            path.unlink()
        elif path.suffix in (".yaml", ".json", ".md"):
            path.write_text(path.read_text().replace(str(folder), PLACEHOLDER))


if __name__ == "__main__":
    torch.set_num_threads(1)
    (target := Path(sys.argv[1])).mkdir()
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        model = shutil.copytree(make_model(scratch), scratch / "stored" / "model")
        store(model, scratch / "stored")
        with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
            archive.add(scratch / "stored", ".")
