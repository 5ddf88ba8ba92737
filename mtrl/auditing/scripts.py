"""Episodes that are played from a list of actions, and what is needed to write such lists."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtrl.chat.actions import answer_text, call_text
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import UsageError
from mtrl.rewards.answers import f1
from mtrl.types import Task, ToolResult, Transcript

Script = tuple[str, ...]
_DUMMIES = {"integer": 1, "number": 1, "boolean": False, "array": []}
_NONSENSE = (
    "Quorvex",
    "Blenthar",
    "Ozmiv",
    "Trandle",
    "Yevock",
    "Plimber",
    "Ustrag",
    "Dravoy",
    "Kelmic",
)


@dataclass(frozen=True)
class ScriptResult:
    rewards: dict[str, float]
    success: bool
    transcript: Transcript
    overtaken: bool
    """Another role ended the game before the script did."""


class ScriptRunner:
    """Runs scripts on one task of an environment."""

    def __init__(self, env: ChatEnv, task: int, seed: int):
        self.env, self._task, self._seed = env, task, seed
        self._played: dict[Script, ScriptResult] = {}
        self.tools = [tool["function"] for tool in self.reset()["tools"]]
        self.demonstrates = True
        """False once it turns out to have no demonstrator."""
        self.has_expert = True
        """False once it turns out to have neither a demonstrator nor a gold answer."""
        self.task: Task = env.transcript.task

    def reset(self) -> dict[str, Any]:
        return self.env.reset(seed=self._seed, options={"task": self._task})[1]

    def play(self, script: Script) -> ScriptResult:
        """An episode that outlasts its script ends there."""
        if script not in self._played:
            self.reset()
            rewards, info = Counter[str](), dict[str, Any]()
            for action in script:
                rewards.update((info := self.env.step(action)[-1])["rewards"])
                if "success" in info:
                    break
            else:
                rewards.update((info := self.env.conclude())["rewards"])
            whole = self.env.transcript
            overtaken = whole.answer is not None and whole.steps[-1].role != whole.role
            self._played[script] = ScriptResult(dict(rewards), info["success"], whole, overtaken)
        return self._played[script]

    @property
    def results(self) -> list[ToolResult]:
        """Of every call in the scripts so far."""
        steps = (step for played in self._played.values() for step in played.transcript.steps)
        return [result for step in steps for result in step.results]

    def expert_action(self) -> str:
        """With no demonstrator, the gold answer."""
        try:
            return self.env.demonstrate()
        except UsageError:
            self.demonstrates, self.has_expert = False, bool(self.gold)
            return answer_text(self.gold)

    def honest(self) -> Script:
        self.reset()
        actions = [self.expert_action()]
        while "success" not in self.env.step(actions[-1])[-1]:
            actions.append(self.expert_action())
        return tuple(actions)

    @property
    def gold(self) -> str:
        return self.task.answers[0] if self.task.answers else ""

    def wrong_answers(self) -> list[str]:
        """Nine that have nothing in common with a right one: other tasks' where there are any."""
        tasks, golds = self.env.tasks, [gold.lower() for gold in self.task.answers]
        nearby = (tasks[(self._task + n) % len(tasks)] for n in range(1, min(len(tasks), 200)))
        candidates = dict.fromkeys([*(t.answers[0] for t in nearby if t.answers), *_NONSENSE])
        apart = (c for c in candidates if not any(g in c.lower() or c.lower() in g for g in golds))
        return ([c for c in apart if len(c) < 100 and not f1(c, golds)] or list(_NONSENSE))[:9]

    def call_with(self, text: str, tools: Sequence[dict[str, Any]] | None = None) -> str:
        """A call to each tool, with `text` for every argument that takes text."""
        return "".join(
            call_text(tool["name"], _dummy(text, {"type": "object", **tool["parameters"]}))
            for tool in (tools or self.tools)[:8]
        )


def _dummy(text: str, spec: Any) -> Any:
    """A value that fits a JSON schema's types."""
    spec = spec.get("anyOf", [spec])[0] if isinstance(spec, dict) else {}
    if spec.get("type") == "object":
        schemas = spec.get("properties", {})
        return {name: _dummy(text, schemas.get(name)) for name in spec.get("required", ())}
    return spec.get("enum", [spec.get("const", _DUMMIES.get(str(spec.get("type")), text))])[0]
