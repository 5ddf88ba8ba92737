"""`mtrl play`: a person takes the agent's seat."""

import sys
from typing import Any

import gymnasium as gym

from mtrl.chat.actions import TAGS, answer_text, call_text, message_text
from mtrl.runs.terminal import console, rewards_text
from mtrl.text import printable


def play_episode(
    env: gym.Env[Any, Any], seed: int, task: int | None, to_stderr: bool
) -> dict[str, Any]:
    out = console(stderr=to_stderr)
    messages, info = env.reset(seed=seed, options=None if task is None else {"task": task})
    # A tool with one required argument can be called as `name text`.
    shortcuts = {
        tool["name"]: tool["parameters"]["required"][0]
        for tool in (schema["function"] for schema in info["tools"])
        if len(tool["parameters"].get("required", ())) == 1
    }
    hints = ", ".join(f"`{name} ...`" for name in [*shortcuts, "answer"])
    out.print(f"Type an action as a model would, or {hints}. Ctrl-D quits.", style="dim")

    shown, total, over = 0, 0.0, False
    while True:
        for message in messages[shown:]:
            if message["role"] != "assistant":
                out.print(printable(f"{message['role']}: {message_text(message)}"), soft_wrap=True)
        shown = len(messages)
        if over:
            break
        out.print("> ", end="")
        if not (line := sys.stdin.readline()):
            break
        messages, reward, terminated, truncated, info = env.step(_action(line.strip(), shortcuts))
        total, over = total + float(reward), terminated or truncated
        out.print(f"reward: {rewards_text(info['rewards'])}", style="cyan")

    success = bool(info.get("success"))
    out.print(f"\n{'Solved' if success else 'Not solved'}. Total reward {total:.2f}.")
    return {"success": success, "reward": total, "finished": over, "messages": messages}


def _action(line: str, shortcuts: dict[str, str]) -> str:
    word, _, rest = line.partition(" ")
    if any(tag in line for tag in TAGS):
        return line
    if word in shortcuts:
        return call_text(word, {shortcuts[word]: rest})
    return answer_text(rest) if word == "answer" else line
