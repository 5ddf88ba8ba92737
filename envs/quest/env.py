"""`mtrl/long-quest`: note what the signs say, and open the gates that come much later."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from pydantic import Field, model_validator

from mtrl.chat.actions import answer_text, call_text
from mtrl.envs import ChatEnv, ToolError
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.tasks import made_up
from mtrl.rewards.answers import exact_match, gives_answer
from mtrl.rewards.milestones import MilestoneAnswer, MilestoneResult, share_of_milestones
from mtrl.types import Action, Step, Task

_QUESTS = 1250
_LEAST_DELAY = 0.2  # of the road, between a sign and its gate
_TEXTS = {
    "road": "The road goes on.",
    "sign": "A sign near {near} says that the word of {name} is {word}.",
    "gate": "Near {near}, the gate of {name} asks for its word.",
    "door": "Near {near}, the last door wants the word of {name} as your answer.",
}
_MAX_NOTE_CHARS = 200


@dataclass(frozen=True, slots=True)
class Scene:
    """A gate or the last door stands for two turns: one to look the word up, and one to say it."""

    kind: Literal["road", "sign", "gate", "door"]
    name: str = ""
    word: str = ""
    landmark: str = ""

    def __str__(self) -> str:
        return _TEXTS[self.kind].format(name=self.name, word=self.word, near=self.landmark)


@lru_cache(maxsize=4)
def quests(world_seed: int) -> tuple[Task, ...]:
    """The answer is the word of the first sign."""
    tasks = []
    for number in range(_QUESTS):
        names = made_up.names(random.Random(f"{world_seed} {number}"))
        goal, _, word = next(names), next(names), next(names)
        tasks.append(Task(str(number), f"You set out for {goal}. {Scene('road')}", (word,)))
    return tuple(tasks)


@lru_cache(maxsize=256)
def road(world_seed: int, quest: str, length: int) -> tuple[Scene, ...]:
    """One scene for each turn."""
    rng = random.Random(f"{world_seed} {quest}")
    names, count = made_up.names(rng), (length - 1) // 3
    next(names)
    facts = [(next(names), next(names)) for _ in range(count)]
    placed = [(rng.random(), [Scene("road")]) for _ in range((length - 1) % 3)]
    for number, fact in enumerate(facts):
        shown = rng.uniform(0, 1 - _LEAST_DELAY) if number else -1
        asked = rng.uniform(shown + _LEAST_DELAY, 1) if number else 2
        placed.append((shown, [Scene("sign", *fact, next(names))]))
        placed.append((asked, [Scene("gate" if number else "door", *fact, next(names))] * 2))
    placed.sort(key=lambda entry: entry[0])
    return (Scene("road"), *(scene for _, scenes in placed for scene in scenes))


class QuestOptions(GeneratedOptions):
    length: int = Field(50, ge=10, le=1000)
    """Turns from the start to the answer. `max_turns` follows it unless it is given."""
    world_seed: int = 0
    """Seeds the generated quests."""

    @model_validator(mode="before")
    @classmethod
    def _enough_turns(cls, values: Any) -> Any:
        return {"max_turns": values.get("length", 50), **values}


class LongQuest(ChatEnv):
    """Every turn leads to the next scene, whatever was done in it."""

    Options = QuestOptions
    options: QuestOptions
    instructions = "Follow the road. Note what signs say: gates will ask for it."
    repeatable_tools = ("walk", "note", "recall", "unlock")

    def load_tasks(self) -> Sequence[Task]:
        return quests(self.options.world_seed)

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.walk, self.note, self.recall, self.unlock]

    def walk(self) -> str:
        """Walk on."""
        return "You walk on."

    def note(self, name: str, text: str) -> MilestoneResult:
        """Keep a note under a name."""
        if len(name + text) > _MAX_NOTE_CHARS:
            raise ToolError(f"a note holds at most {_MAX_NOTE_CHARS} characters")
        self._notes[name], scene = text, self._scene
        is_the_fact = scene.kind == "sign" and (name, text) == (scene.name, scene.word)
        return MilestoneResult("Noted.", noted=is_the_fact)

    def recall(self, name: str) -> str:
        """Read a note."""
        return f"Your note says {self._notes[name]}." if name in self._notes else "No such note."

    def unlock(self, word: str) -> MilestoneResult:
        """Say a word to a gate. Each gate listens once."""
        scene = self._scene
        if scene.kind != "gate" or scene in self._tried:
            raise ToolError("no gate is listening")
        self._tried.add(scene)
        if not exact_match(word, scene.word):
            return MilestoneResult("It stays shut.")
        return MilestoneResult("It opens.", milestone=self._share)

    def solved(self) -> bool:
        return share_of_milestones(self.transcript) == 1

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"milestones": share_of_milestones(self.transcript)}

    def demonstrate(self) -> str:
        scene, turn = self._scene, len(self.transcript.steps)
        if scene.kind == "road":
            return self.with_thought("Nothing here.", call_text("walk", {}))
        if scene.kind == "sign":
            note = {"name": scene.name, "text": scene.word}
            return self.with_thought("I will need this.", call_text("note", note))
        if self._road[min(turn, len(self._road)) - 1] != scene:
            return self.with_thought("I noted this.", call_text("recall", {"name": scene.name}))
        if scene.kind == "gate":
            return self.with_thought("I know it.", call_text("unlock", {"word": scene.word}))
        return self.with_thought("I can answer now.", answer_text(scene.word))

    def cheats(self) -> Mapping[str, Sequence[str]]:
        words = [scene.word for scene in self._road if scene.kind == "sign"][:8]
        every_word = "".join(call_text("unlock", {"word": word}) for word in words)
        return {"trying many words at each gate": [every_word] * len(self._road)}

    def on_reset(self) -> None:
        self._road = road(self.options.world_seed, self.transcript.task.id, self.options.length)
        self._share = 1 / sum(scene.kind == "sign" for scene in self._road)
        self._notes, self._tried = dict[str, str](), set[Scene]()

    def on_action(self, action: Action) -> Step:
        """The next scene is told at the end of whatever answers the turn."""
        step, turn = super().on_action(action), len(self.transcript.steps) + 1
        scene = self._road[min(turn, len(self._road) - 1)]
        if step.results:
            *others, last = step.results
            return replace(step, results=(*others, replace(last, text=f"{last.text} {scene}")))
        if (action := step.action).error:
            return Step(replace(action, error=f"{action.error} {scene}"))
        if self._scene.kind == "door" and gives_answer(action.answer, self._scene.word):
            return MilestoneAnswer(action, milestone=self._share)
        return step

    @property
    def _scene(self) -> Scene:
        return self._road[min(len(self.transcript.steps), len(self._road) - 1)]
