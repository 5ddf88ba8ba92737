"""Environments that each break one rule of the contract."""

from itertools import count

from mtrl.envs.search.env import SearchQA

_calls = count()


class Unseeded(SearchQA):
    def search(self, query: str) -> str:
        return f"Result {next(_calls)}"


class Leaky(SearchQA):
    def reset(self, *, seed=None, options=None):
        chat, info = super().reset(seed=seed, options=options)
        return chat, info | {"hint": self.transcript.task.answers[0]}


class Generous(SearchQA):
    def step(self, action):
        chat, reward, *rest = super().step(action)
        return chat, reward + 1, *rest


class Forgetful(SearchQA):
    def restore(self, snapshot):
        self.reset(seed=0)


class Touchy(SearchQA):
    def step(self, action):
        return super().step(action.strip())


class Unsplit(SearchQA):
    def load_tasks(self):
        return self.load_test_tasks()


class Noisy(SearchQA):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"call": next(_calls)}
