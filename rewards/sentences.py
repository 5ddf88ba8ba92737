"""Finding the answer in a sentence."""

import re
from collections.abc import Sequence

from mtrl.rewards.answer_tokens import answer_tokens
from mtrl.text import STOP_WORDS, plain_words

_MAX_CHARS = 4000
# A full stop after an initial or a title ends no sentence.
_SENTENCE_END = re.compile(r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<=[.!?])\s+(?=[^a-z])|\n|(?<=。)")
_ANNOUNCED = re.compile(r"\banswer\W{0,3}(?: is\b:?|:)\**\s*", re.I)
_MARKED = re.compile(r"\*\*([^*\n]{1,200})\*\*|\\boxed\{([^{}]{1,200})\}")
_TEX = re.compile(r"\\[()\[\]]|\\(?=[$%])|`")
_NUMBER_TOKEN = re.compile(r"-?\d+(?:/\d+)?")
_CLAUSE_END = re.compile(r"[,;](?=\s)")
_COPULAS = frozenset({"is", "are", "was", "were", "be", "equals", "="})
_LINKS = STOP_WORDS | _COPULAS | {"called", "named", "so", "therefore", "thus", "answer", ","}
_DOUBTS = frozenset(
    {"or", "nor", "not", "isnt", "wasnt", "never", "either", "maybe", "perhaps", "possibly"}
    | {"might", "could", "alternatively", "otherwise", "between", "except", "unless"}
)
_CHANGES_A_NUMBER = frozenset(
    {"hundred", "thousand", "million", "billion", "than", "least", "most", "over", "under"}
    | {"minus", "negative", "+", "*", "/", "^", "!", "<", ">", "-", "%"}
)


def states(reply: str, golds: Sequence[str], question: str) -> bool:
    """Whether a reply in prose gives a short answer, as "The sum is 22." gives 22.

    A reply gets one guess. Its wording and the question decide which words those are, so a reply
    that lists candidates, or repeats a whole passage, is right no more often than one of them.
    """
    text = _TEX.sub("", reply[-_MAX_CHARS:]).strip()
    sentences = [piece for piece in _SENTENCE_END.split(text) if any(map(str.isalnum, piece))]
    asked = set(answer_tokens(question[-_MAX_CHARS:]))
    if not sentences or _lists_candidates(sentences, asked):
        return False
    return any(_states(sentences, gold, asked) for gold in map(answer_tokens, golds) if gold)


def _states(sentences: list[str], gold: list[str], asked: set[str]) -> bool:
    if gold in (["yes"], ["no"]):
        words = plain_words(" ".join(sentences))
        if words[0] in ("yes", "no"):
            return words[0] == gold[0] and len({"yes", "no"}.intersection(words)) == 1
    is_a_number = len(gold) == 1 and bool(_NUMBER_TOKEN.fullmatch(gold[0]))
    sentence = _conclusion(sentences, asked, is_a_number)
    tokens = _tokens(sentence)
    if _DOUBTS.intersection(tokens).difference(gold, asked - {"or"}):
        return False
    marked = {tuple(answer_tokens("".join(groups))) for groups in _MARKED.findall(sentence)}
    tokens = _tokens(_MARKED.sub(lambda match: match[1] or match[2], sentence))
    *before, announced = _ANNOUNCED.split(sentence)
    if before and answer_tokens(announced) == gold:
        return True
    if is_a_number:
        return _ends_on_the_number(tokens, gold[0], asked)
    if guesses := [list(phrase) for phrase in marked if not asked.issuperset(phrase)]:
        return guesses == [gold] and not _is_in_a_list(tokens, gold, asked)
    if asked.issuperset(gold):
        return _picks(sentence, tokens, gold)
    return _ends_on_the_words(tokens, gold, asked)


def _conclusion(sentences: list[str], asked: set[str], is_a_number: bool) -> str:
    """The last sentence that announces an answer or holds a number, or that echoes the question."""
    if announcing := [s for s in sentences if _ANNOUNCED.split(s)[1:] not in ([], [""])]:
        return announcing[-1]
    if is_a_number:
        return next((s for s in reversed(sentences) if re.search(r"\d", s)), "")
    number = max(
        reversed(range(len(sentences))),
        key=lambda n: len(asked.intersection(answer_tokens(sentences[n])) - STOP_WORDS),
    )
    leads_on = sentences[number].rstrip().endswith(":")
    return ", ".join(sentences[number:]) if leads_on else sentences[number]


def _lists_candidates(sentences: list[str], asked: set[str]) -> bool:
    """Whether two sentences differ only in the one thing that each says, or one begins with or."""
    said: dict[tuple[str, ...], list[str]] = {}
    for tokens in map(answer_tokens, sentences):
        added = [token for token in tokens if _is_new(token, asked)]
        frame = tuple(token for token in tokens if token not in added)
        if tokens[0] == "or" or (len(added) == 1 and said.setdefault(frame, added) != added):
            return True
    return False


def _ends_on_the_number(tokens: list[str], gold: str, asked: set[str]) -> bool:
    """Its only number that the question did not give. What stands before an = is its working."""
    is_a_sentence = bool(_LINKS.intersection(tokens) - {","}) or len(tokens) > 3
    if not (is_a_sentence or asked.issuperset(set(tokens) - {gold})):
        return False
    result = tokens[max((n + 1 for n, token in enumerate(tokens) if token == "="), default=0) :]
    places = [n for n, token in enumerate(result) if token[-1].isdigit()]
    added = [n for n in places if result[n] not in asked]
    if not added:  # the answer is one of the question's numbers
        added = [n for n in places[-1:] if not n or _COPULAS.intersection(result[n - 1 : n])]
    if {result[n] for n in added} != {gold}:
        return False
    beside = {*result[max(0, added[-1] - 1) : added[-1] + 2]}
    expected = {"%"} if asked & {"%", "percent", "percentage"} else set()
    return _CHANGES_A_NUMBER.isdisjoint(beside - expected)


def _ends_on_the_words(tokens: list[str], gold: list[str], asked: set[str]) -> bool:
    """The last thing that it adds to the question's words is the gold, and not a longer name."""
    start = _last_place(tokens, gold)
    if start is None or any(_is_new(token, asked) for token in tokens[start + len(gold) :]):
        return False
    is_a_sentence = bool(_LINKS.intersection(tokens).difference(gold, ","))
    is_whole = not (start and _is_new(tokens[start - 1], asked))
    return is_a_sentence and is_whole and not _is_in_a_list(tokens, gold, asked)


def _picks(sentence: str, tokens: list[str], gold: list[str]) -> bool:
    """For a choice that the question offers: "It is X", or "X is the older"."""
    copulas = [n for n, token in enumerate(tokens) if token in _COPULAS]
    if not copulas:
        return False
    describes_first = plain_words(sentence)[0] in ("the", "it", "that")
    return gold == (tokens[copulas[-1] + 1 :] if describes_first else tokens[: copulas[0]])


def _is_in_a_list(tokens: list[str], gold: list[str], asked: set[str]) -> bool:
    start = _last_place(tokens, gold) or 0
    before = " ".join(_role(token, asked) for token in tokens[:start])
    after = " ".join(_role(token, asked) for token in tokens[start + len(gold) :])
    return bool(re.search(r"new( joint)+$", before) or re.match(r"(joint )+new", after))


def _role(token: str, asked: set[str]) -> str:
    return "joint" if token in (",", "and") else "new" if _is_new(token, asked) else "old"


def _last_place(tokens: list[str], gold: list[str]) -> int | None:
    """The tokens lose the commas within the gold, as in "Paris, Texas"."""
    places = [n for n, token in enumerate(tokens) if token != ","]
    for first in reversed(range(len(places) - len(gold) + 1)):
        span = places[first : first + len(gold)]
        if [tokens[n] for n in span] == gold:
            tokens[span[0] : span[-1] + 1] = gold
            return span[0]
    return None


def _is_new(token: str, asked: set[str]) -> bool:
    return token not in asked and token not in _LINKS


def _tokens(sentence: str) -> list[str]:
    """Those of `answer_tokens`, with a comma between clauses, and is for a colon."""
    clauses = _CLAUSE_END.split(re.sub(r":(?=\s|,)|['’]s(?<=[Ii]t['’]s)", " is ", sentence))
    return [token for part in clauses if part.strip() for token in (",", *answer_tokens(part))][1:]
