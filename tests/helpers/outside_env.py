"""A long episode whose tool acts on the outside world, a file, and can kill its own process."""

import os
import signal
from pathlib import Path

from mtrl.chat.actions import call_text, parse_action
from mtrl.envs.quest.env import LongQuest


class PostedQuest(LongQuest):
    """Whatever a random model writes is posted. KILL_AT names turns: `7` before one, `7+` after."""

    def tools(self):
        return [self.post]

    def post(self, text: str) -> int:
        with Path(os.environ["MAILBOX"]).open("a") as mailbox:
            print(self.transcript.task.id, len(self.transcript.steps), ascii(text), file=mailbox)
        return len(text)

    def on_action(self, action):
        posted = call_text("post", {"text": action.text.replace("<", "")})
        return super().on_action(parse_action(posted))

    def step(self, action):
        turn = len(self.transcript.steps)
        _die_at(f"{turn}")
        result = super().step(action)
        _die_at(f"{turn}+")
        return result


def _die_at(point):
    if os.environ.get("KILL_AT") == point:
        os.kill(os.getpid(), signal.SIGKILL)


def even(transcript):
    return float(sum(result.value for result in transcript.steps[-1].results) % 2 == 0)
