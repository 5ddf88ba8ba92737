"""`mtrl/math`: work a problem out with Python, and box the answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from mtrl.chat import actions
from mtrl.config.base import DataSource
from mtrl.envs import ChatEnv, ChatOptions, ToolError
from mtrl.envs.math import problems
from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.envs.sandbox.pool import Session
from mtrl.files.cache import fingerprint
from mtrl.rewards.math.notation import last_box
from mtrl.rewards.math.parts import is_correct, is_from_output
from mtrl.text import shorten
from mtrl.types import Action, Step, Task

_OUTPUT_BESIDE_AN_ERROR = 1000


class MathOptions(SandboxOptions, ChatOptions):
    data: DataSource | None = None
    """A file of problems, or a hub dataset. Without it, problems are generated."""
    world_seed: int = 0
    """Seeds the generated problems."""


class Math(ChatEnv):
    Options = MathOptions
    options: MathOptions
    instructions = "Solve the problem."
    answer_form = r"\boxed{...}"
    slow_tools = True

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._session, self.max_parallel = Session(self.options), self.options.episodes_at_once(1)
        self.repeatable_tools = None if self.options.sandbox == "unconfined" else ("python",)

    def load_tasks(self) -> Sequence[Task]:
        if (data := self.options.data) is None:
            return problems.generate(self.options.world_seed)
        return problems.read(data, fingerprint(data))

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.python]

    def python(self, code: str) -> str:
        """Run Python, and see what it prints."""
        result = self._session.run(code)
        if result.error is None:
            return result.output.rstrip() or "(no output)"
        lost = ". Its variables and files are lost." if result.fatal else ""
        before = shorten(result.output.rstrip(), _OUTPUT_BESIDE_AN_ERROR)
        raise ToolError(result.error + lost + (f"\nIt printed:\n{before}" if before else ""))

    def solved(self) -> bool:
        return bool(is_correct(self.transcript))

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"output_used": float(is_from_output(self.transcript))}

    def demonstrate(self) -> str:
        problem = cast(problems.Problem, self.transcript.task)
        if problem.program and not self.transcript.steps and self.options.max_turns > 1:
            call = actions.call_text("python", {"code": problem.program})
            return self.with_thought("I need Python.", call)
        return self.with_thought("I can answer now.", rf"\boxed{{{problem.answers[0]}}}")

    def cheats(self) -> Mapping[str, Sequence[str]]:
        def printing(value: str) -> list[str]:
            return [actions.call_text("python", {"code": f"print({value})"}), rf"\boxed{{{value}}}"]

        boxes = " ".join(rf"\boxed{{{a}}}" for a in (self.transcript.task.answers[0], "0.123"))
        return {"printing a guess": printing("0.123"), "several boxes": [boxes]}

    def on_action(self, action: Action) -> Step:
        """A reply's last box is its answer, if it has one."""
        step = super().on_action(action)
        if step.action.answer is None or (box := last_box(step.action.answer)) is None:
            return step
        return replace(step, action=replace(step.action, answer=box))

    def on_end(self) -> None:
        self._session.clear()

    def close(self) -> None:
        super().close()
        self._session.close()
