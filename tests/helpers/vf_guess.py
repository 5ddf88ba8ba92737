"""A verifiers environment that plays the user, and keeps verifiers' default runtime: its cloud."""

from itertools import count

import verifiers.v1 as vf


class GuessTask(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    pass


class Guesses(vf.Taskset[GuessTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (GuessTask(vf.TaskData(prompt="Guess my digit."), self.config.task) for _ in count())


class GuessConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class GuessEnv(vf.Env[GuessConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated and segment.last_reply != str(task.data.idx % 10):
                segment = await interaction.turn("No.")
        interaction.trace.record_reward("guessed", float(not segment.terminated))


__all__ = ["GuessEnv", "Guesses"]
