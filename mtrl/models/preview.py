"""`mtrl render`: an expert's episode as a model sees it. No weights are loaded."""

from typing import Any

from mtrl.chat.actions import as_message, call_ids, parse_action
from mtrl.config.commands import RenderConfig
from mtrl.models.sources import load_renderer
from mtrl.rollouts.demonstrations import Demonstrations, demonstration
from mtrl.rollouts.environments import pool_of, roles_with_a_policy


def render_episode(env: str, config: RenderConfig) -> dict[str, Any]:
    """Each turn's prompt is what it adds to the context, so all in a row are the whole of it."""
    renderer = load_renderer(env, config, roles_with_a_policy(env, config)[0])
    with pool_of(env, config, "train") as envs:
        if config.demos:
            [chat] = Demonstrations(envs.wrapped, (), config.demos, config.seed).take(
                config.task, 1
            )
        else:
            chat = demonstration(envs.wrapped, config.task, config.seed)
    turns = []
    for number, turn in enumerate(renderer.turns(chat, chat.tools)):
        parsed = renderer.parse(turn, chat.tools)
        action = parse_action(parsed)
        message = as_message(action, call_ids(action, number))
        if not isinstance(parsed, str):
            message = parsed | {key: message[key] for key in message.keys() & {"tool_calls"}}
        turns.append(
            {
                "prompt": renderer.decode(turn.prompt_ids),
                "sampled": renderer.decode(turn.ids),
                "message": message,
                "trained": not turn.copied,
                "prompt_tokens": len(turn.prompt_ids),
                "sampled_tokens": len(turn.ids),
            }
        )
    about = {"tool_format": renderer.tool_format, "thinks": renderer.thinks}
    return {"env": env, "model": config.model, **about, "turns": turns}
