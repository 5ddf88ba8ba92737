"""What the tests of `mtrl/agent` share."""

import gymnasium as gym
import httpx
import openai

ROWS = [{"question": f"Q{n}?", "level": n} for n in range(10)]
SMALL = {"steps": 1, "tasks_per_step": 2, "eval_episodes": 1, "max_turn_tokens": 6}
HTTP = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_connections=None))
"""A new one would load the system's certificates, which takes longer than an episode."""


def client_of(session, **more):
    keys = {"base_url": session.base_url, "api_key": session.api_key, "http_client": HTTP}
    return openai.OpenAI(**keys, **more)


def user(text):
    return {"role": "user", "content": text}


def play(agent, *actions, **options):
    """What reset returned, and each step."""
    with gym.make("mtrl/agent", agent=agent, data=ROWS, **options) as env:
        return [env.reset(options={"task": 3}), *map(env.step, actions)]
