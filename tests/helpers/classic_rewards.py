"""Reward functions as people write them for verifiers."""


def correct(completion, answer, **kwargs):
    return float(answer in completion[-1]["content"])


async def searches(prompt, completion, state):
    assert prompt[-1]["role"] == "user"
    return sum(message["role"] == "tool" for message in completion) / state["turn"]


def parsed(completion, parser):
    return 1
