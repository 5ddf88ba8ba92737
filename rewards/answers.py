"""Whether a reply gives a gold answer, alone or in a sentence, and the rewards built on that."""

from collections import Counter
from collections.abc import Callable, Iterable

from mtrl.rewards.answer_tokens import answer_tokens, is_another_version
from mtrl.rewards.sentences import states
from mtrl.text import answer_words
from mtrl.types import Transcript

_Golds = str | Iterable[str]
_Tokens = Callable[[str], list[str]]


def exact_match(answer: str | None, golds: _Golds) -> bool:
    """Whether `answer` equals a gold, apart from case, articles and plain punctuation.

    Numbers are compared by value, and signs, units and other symbols count.
    """
    return _exact(answer_tokens, answer, _but_other_versions(answer, golds))


def gives_answer(reply: str | None, golds: _Golds, question: str = "") -> bool:
    """Whether `reply` is an exact match of a gold, or says it in a sentence and offers no other."""
    golds = _but_other_versions(reply, golds, question)
    return _exact(answer_tokens, reply, golds) or states(reply or "", golds, question)


def f1(answer: str | None, golds: _Golds) -> float:
    """The best token-level F1 of `answer` against a gold. Yes and no get no partial credit."""
    return _best_f1(answer_tokens, answer, _but_other_versions(answer, golds))


def squad_exact_match(answer: str | None, golds: _Golds) -> bool:
    """By SQuAD's rule, for comparing with papers. It drops all punctuation, even a minus sign."""
    return _exact(answer_words, answer, golds)


def squad_f1(answer: str | None, golds: _Golds) -> float:
    return _best_f1(answer_words, answer, golds)


def solved(transcript: Transcript) -> float:
    """1 if the environment counts the episode as a success."""
    return float(bool(transcript.solved))


def own_score(transcript: Transcript) -> float:
    """The outcome reward that the environment or the agent itself gives."""
    return transcript.score or 0.0


def step_reward(transcript: Transcript) -> float:
    """The turn reward that the environment or the agent itself gives."""
    return transcript.steps[-1].reward


def answer_is_exact(transcript: Transcript) -> float:
    """1 if the answer is a gold answer, alone or in a sentence that offers no other."""
    task = transcript.task
    return float(gives_answer(transcript.answer, task.answers, task.question))


def answer_f1(transcript: Transcript) -> float:
    """1 for a right answer, and otherwise its word F1 against the best gold answer."""
    task = transcript.task
    golds = _but_other_versions(transcript.answer, task.answers, task.question)
    return answer_is_exact(transcript) or f1(transcript.answer, golds)


def answer_is_squad_exact(transcript: Transcript) -> float:
    """Exact match by SQuAD's rule."""
    return float(squad_exact_match(transcript.answer, transcript.task.answers))


def answer_squad_f1(transcript: Transcript) -> float:
    """F1 by SQuAD's rule."""
    return squad_f1(transcript.answer, transcript.task.answers)


def _but_other_versions(answer: str | None, golds: _Golds, question: str = "") -> list[str]:
    return [g for g in _listed(golds) if not is_another_version(answer or "", g, question)]


def _exact(tokens_of: _Tokens, answer: str | None, golds: _Golds) -> bool:
    tokens = tokens_of(answer or "")
    return bool(tokens) and tokens in map(tokens_of, _listed(golds))


def _best_f1(tokens_of: _Tokens, answer: str | None, golds: _Golds) -> float:
    tokens = tokens_of(answer or "")
    return max((_f1(tokens, tokens_of(gold)) for gold in _listed(golds)), default=0.0)


def _listed(golds: _Golds) -> Iterable[str]:
    return [golds] if isinstance(golds, str) else golds


def _f1(words: list[str], gold: list[str]) -> float:
    if words != gold and any(side in (["yes"], ["no"]) for side in (words, gold)):
        return 0.0
    shared = (Counter(words) & Counter(gold)).total()
    return 2 * shared / (len(words) + len(gold)) if shared else 0.0
