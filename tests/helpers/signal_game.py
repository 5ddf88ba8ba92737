"""The least game: one role names a side, the other repeats one. Each is paid for its own side."""

from mtrl.chat.actions import answer_text, call_text, parse_action
from mtrl.envs import Task
from mtrl.envs.games.game import Game
from mtrl.rewards.dialogue import Said, said_by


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
        return said_by("caller", transcript.steps) == ["heads"]
    return transcript.answer == "tails"


class Relay(Game):
    """Whatever a random model writes is passed on, until the turn limit."""

    roles = ("first", "second")
    repeatable_tools = ("pick",)

    def load_tasks(self):
        return [Task(str(n), f"Toss {n}?", ("",)) for n in range(50)]

    def tools_of(self, role):
        return [pick]

    def briefing(self, role):
        return "Play.", self.transcript.task.question

    def demonstrate(self):
        return "he"

    def on_action(self, action):
        picked = call_text("pick", {"side": action.text.replace("<", "")})
        return super().on_action(parse_action(picked))


def _is_even(step):
    return sum(step.results[0].value.text.encode()[:1]) % 2 == 0


def even_turn(transcript):
    return _is_even(transcript.steps[-1])


def even_opening(transcript):
    """So the outcome is decided long before it is known."""
    return any(_is_even(s) for s in transcript.steps[:2] if s.role == transcript.role)
