"""What the tests of `mtrl/agent` share."""

import gymnasium as gym

ROWS = [{"question": f"Q{n}?", "level": n} for n in range(10)]
SMALL = {"steps": 1, "tasks_per_step": 2, "eval_episodes": 1, "max_turn_tokens": 6}


def user(text):
    return {"role": "user", "content": text}


def play(agent, *actions, **options):
    """What reset returned, and each step."""
    with gym.make("mtrl/agent", agent=agent, data=ROWS, **options) as env:
        return [env.reset(options={"task": 3}), *map(env.step, actions)]
