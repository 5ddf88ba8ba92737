"""`max_tool_seconds` and `max_reward_seconds`. Only a call in another thread can be given up on."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tools.functions import Runner, in_place
from mtrl.runtime.background import Worker, awaited

HOOKS = (
    *("reset", "on_reply", "own_score", "solved", "metrics", "on_end", "close"),
    *("demonstrate", "cheats", "snapshot"),
)


def limited_runners(
    env: object, hooks: Iterable[str], options: ChatOptions
) -> tuple[Runner, Runner]:
    """For tools and for rewards. The hooks move to their thread, so as to share its objects."""
    if not (options.max_tool_seconds or options.max_reward_seconds):
        return in_place, in_place
    worker = Worker()

    def there(method: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        return worker.call(lambda: awaited(method(*args, **keywords)))

    for name in hooks:
        setattr(env, name, wraps(method := getattr(env, name))(partial(there, method)))
    return (
        partial(worker.call, seconds=options.max_tool_seconds),
        partial(worker.call, seconds=options.max_reward_seconds),
    )
