"""The least game: one role names a side, the other repeats one. Each is paid for its own side."""

from mtrl.actions import answer_text, call_text
from mtrl.envs import Task
from mtrl.envs.games.game import Game
from mtrl.rewards.dialogue import Said, messages_of


class Signals(Game):
    roles = ("caller", "judge")

    def load_tasks(self):
        return [Task(str(n), f"Toss {n}?", ("tails",)) for n in range(50)]

    def tools_of(self, role):
        return [pick] if role == "caller" else []

    def briefing(self, role):
        return "Play.", self.transcript.task.question

    def demonstrate(self):
        side = str(self.np_random.choice(["heads", "tails"]))
        return answer_text(side) if self.role == "judge" else call_text("pick", {"side": side})


def pick(side: str) -> Said:
    return Said(side)


def own_side(transcript):
    if transcript.role == "caller":
        return messages_of("caller", transcript.steps) == ["heads"]
    return transcript.answer == "tails"
