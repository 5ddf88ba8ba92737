"""Text normalisation, shared by answer matching, evidence matching and search."""

import hashlib
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

# Scripts written without spaces: Thai, Lao, Burmese, Khmer, kana and Han.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\U00020000-\U0002ffff"
)
STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be but by did do does for from had has have how if in into is it its "
        "of on or s such that the their then there these they this to was were what when where "
        "which who whom whose why will with",
    )
)
_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FRACTION = re.compile("[¼-¾⅐-⅞]")
_POWER = re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
ARTICLES = frozenset({"a", "an", "the"})


def _is_punctuation(char: str) -> bool:
    """Punctuation of any script, ASCII symbols, and invisible formatting characters."""
    category = unicodedata.category(char)
    return category[0] == "P" or category == "Cf" or char in string.punctuation


def fold(text: str) -> str:
    """Remove differences of case and of Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()


def spelled_out(text: str) -> str:
    """With 1½ as 1 1/2, and 10² as 10^2. Unicode's own normal form makes them 11/2 and 102."""
    text = _FRACTION.sub(lambda match: " " + unicodedata.normalize("NFKC", match[0]), text)
    text = _POWER.sub(lambda match: "^" + unicodedata.normalize("NFKC", match[0]), text)
    return text.replace("⁄", "/").replace("−", "-")


def bare_words(text: str) -> list[str]:
    """Its words without their punctuation. Each character of an unspaced script is a word."""
    return _WORD.findall("".join(char for char in text if not _is_punctuation(char)))


def answer_words(text: str) -> list[str]:
    """SQuAD's normalisation, extended to Unicode: no case, punctuation or articles.

    Tasks are split into train and test by it, so it must never change. Text made only of articles
    or punctuation ("A", "!!!") keeps them, so that it matches itself and nothing else.
    """
    folded = fold(text)
    words = bare_words(folded)
    return [word for word in words if word not in ARTICLES] or words or folded.split()


def question_key(question: str) -> bytes:
    """What the split into train and test goes by. Copies of a question share it."""
    return hashlib.sha256(" ".join(answer_words(question)).encode()).digest()


def keys_of_beginnings(texts: Iterable[str]) -> Iterator[bytes]:
    """The `question_key` of the first text, of the first two as lines, and so on. It is linear."""
    digest, separator = hashlib.sha256(), ""
    for text in texts:
        if line := " ".join(word for word in bare_words(fold(text)) if word not in ARTICLES):
            digest.update((separator + line).encode())
            separator = " "
        yield digest.digest() if separator else question_key(text)


@lru_cache(maxsize=4096)
def plain_words(text: str) -> tuple[str, ...]:
    """Folded words, with punctuation as a separator, since corpora space it differently."""
    return tuple(_WORD.findall("".join(" " if _is_punctuation(c) else c for c in fold(text))))


@lru_cache(maxsize=4096)
def content_words(text: str) -> frozenset[str]:
    return frozenset(plain_words(text)) - STOP_WORDS


def contains_phrase(text: str, phrase: str) -> bool:
    """Whether `phrase` occurs in `text` as whole words."""
    words = plain_words(phrase)
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(plain_words(text))} "


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but no tokenizer or index accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Without the control characters that would drive a terminal."""
    return _CONTROL.sub("\ufffd", text)


def shorten(text: str, limit: int) -> str:
    """Cut `text` after `limit` characters, and say so."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]} [... {len(text) - limit} more characters]"
