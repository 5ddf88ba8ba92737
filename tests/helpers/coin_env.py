"""The least task with two turns: pick a side, then answer. Only heads is ever right."""

from mtrl.chat.actions import answer_text, call_text
from mtrl.envs import ChatEnv, Task


class Coin(ChatEnv):
    def load_tasks(self):
        return [Task(str(n), f"Toss {n}?", ("heads",)) for n in range(50)]

    def tools(self):
        return [pick]

    def demonstrate(self):
        """No expert: it guesses, so that the tests of RL have something to learn."""
        side = str(self.np_random.choice(["heads", "tails"]))
        return answer_text(side) if self.transcript.steps else call_text("pick", {"side": side})


def pick(side: str) -> str:
    return "ok"


def called_heads(transcript):
    first, *later = transcript.steps
    return float(not later and any(c.arguments == {"side": "heads"} for c in first.action.calls))
