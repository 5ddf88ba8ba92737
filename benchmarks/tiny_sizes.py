"""Which sizes of `tiny` learn to copy, and what the warm-up of each costs.

Each learns three-hop questions, and measured on held-out ones, whose names are new.
"""

import argparse
from time import perf_counter
from typing import cast

import torch

from mtrl import registry
from mtrl.envs import ChatEnv
from mtrl.models.tiny.pretraining import Pretraining, Size
from mtrl.rollouts.demonstrations import demonstration
from mtrl.types import Message

SIZES = ["64,2,128", "48,2,128", "32,2,128", "16,2,128", "48,1,128", "48,2,32", "48,2,0"]


def chats(split: str) -> list[list[Message]]:
    env = cast(ChatEnv, registry.make("mtrl/search-qa", split=split, hops=3).unwrapped)
    return [demonstration(env, task) for task in range(len(env.tasks))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="WIDTH,LAYERS,PIECES")
    train, test = chats("train"), chats("test")
    print("width layers vocabulary parameters tokens/chat copying imitation seconds")
    for text in parser.parse_args().sizes:
        size, started = Size(*map(int, text.split(","))), perf_counter()
        torch.manual_seed(0)
        pretraining = Pretraining(train, size)
        pretraining.learn_the_task()
        seconds = perf_counter() - started
        rows = pretraining.rows_of(test)
        skill, length = pretraining.skill(rows), sum(len(row.ids) for row in rows) / len(rows)
        print(
            f"{size.width:5} {size.layers:6} {len(pretraining.tokenizer):10} "
            f"{pretraining.model.num_parameters():10,} {length:11.0f} {skill.copying:7.1%} "
            f"{skill.imitation:9.1%} {seconds:7.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
