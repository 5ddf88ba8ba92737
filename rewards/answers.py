"""Short answers against gold aliases: exact match and F1."""

from collections import Counter
from collections.abc import Iterable

from mtrl.text import answer_words
from mtrl.types import Transcript


def exact_match(answer: str | None, golds: str | Iterable[str]) -> bool:
    """Whether `answer` equals a gold, case, punctuation, articles and Unicode form aside."""
    words = answer_words(answer or "")
    return bool(words) and words in _gold_words(golds)


def f1(answer: str | None, golds: str | Iterable[str]) -> float:
    """The best word-level F1 of `answer` against a gold. Yes and no get no partial credit."""
    words = answer_words(answer or "")
    return max((_f1(words, gold) for gold in _gold_words(golds)), default=0.0)


def solved(transcript: Transcript) -> float:
    """The environment's own verdict, whatever it checks."""
    return float(bool(transcript.solved))


def own_score(transcript: Transcript) -> float:
    return transcript.score or 0.0


def answer_is_exact(transcript: Transcript) -> float:
    return float(exact_match(transcript.answer, transcript.task.answers))


def answer_f1(transcript: Transcript) -> float:
    return f1(transcript.answer, transcript.task.answers)


def _gold_words(golds: str | Iterable[str]) -> list[list[str]]:
    return [answer_words(gold) for gold in ([golds] if isinstance(golds, str) else golds)]


def _f1(words: list[str], gold: list[str]) -> float:
    if words != gold and any(side in (["yes"], ["no"]) for side in (words, gold)):
        return 0.0
    shared = (Counter(words) & Counter(gold)).total()
    return 2 * shared / (len(words) + len(gold)) if shared else 0.0
