"""Whether a reply gives a gold answer, alone or in a sentence, and the rewards built on that.

Answers are compared as tokens. SQuAD's rule drops all punctuation, and so takes -5 for 5, 1.5 for
15 and C++ for C#. Here a number is its value, and a symbol stays wherever it may carry meaning.
Model output is untrusted, so tokenising runs in linear time.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

from mtrl.text import ARTICLES, STOP_WORDS, answer_words, bare_words, fold, plain_words, spelled_out
from mtrl.types import Transcript

_Golds = str | Iterable[str]
_Tokens = Callable[[str], list[str]]

# For splitting text into tokens.
_MARKS = str.maketrans({"–": "-", "‐": "-", "‑": "-", "“": '"', "”": '"', "’": "'", "‘": "'"})
_WRAPPED = re.compile(r"""(?<![\w*])(\*{1,3}|"|')(?=\S)([^*"]{1,200}?)(?<=\S)\1(?![\w*])""")
_OPERATOR = re.compile(r"[+*^=]|[\d)] ?[-/] ?[\d(]")
_PATTERN = r"""(
    \d++(?:[.:/]\d++){2,}+ | \d++:\d++                              # a date, a time or a version
  | [1-9]\d{0,2}(?:(?:,\d{3})++|(?:,\d\d)++,\d{3})(?:\.\d++)?(?!,?\d)
  | (?<!\d,)\d++,\d++(?!,\d)                                      # a decimal comma, or a pair
  | (?:\d++\ )?\d++/\d++(?!\.\d)
  | (?:\d++(?:\.\d++)?|(?<![\w.])\.\d++)(?:e[-+]?\d{1,3}(?!\w))?
  | (?<![^\s(\[{=<>,:*/^+$€£¥-])-(?=[^\s-]) | ^- | (?<=[\d%)])\ ?-\ ?(?=[\d(]) | (?<=\w)-(?!\S)
  | (?<=[\d)])! | !(?==) | (?<=\d)['"]++(?!s)
  | [+*/^=<>~|$%\#&@°‰BRACKETS]
)"""
_TOKEN, _TOKEN_OF_A_FORMULA = (
    re.compile(_PATTERN.replace("BRACKETS", brackets), re.VERBOSE) for brackets in ("", "()")
)
_NUMBER = re.compile(r"(?!0\d)(?:(\d+) )?(\d+/0*[1-9]\d*|[\d.]+(?:e[-+]?\d+)?)", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d\d\d?)*,\d{3}(\.\d+)?")
_MAX_NUMBER_CHARS = 200
_DECIMAL = re.compile(r"(?<![\d.,])\d{1,6}\.\d{1,6}(?!\.?\d)")
_AFTER_A_NAME = re.compile(r"([^\W\d][\w+#]{0,30})[ -]\Z")
_BEFORE_AN_AMOUNT = re.compile(
    r"about|around|approx\w*|roughly|nearly|almost|exactly|only|just|over|under|than|least|most"
    r"|is|are|was|were|of|at|to|by|for|and|or|costs?|price|ph|magnitude|rs|usd|eur|gbp|chf|[ac][au]d"
)
_ASKS_FOR_A_VERSION = re.compile(r"\b(version|release|section|chapter|clause)s?\b", re.I)

# For finding the answer in a sentence.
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
    return [g for g in _listed(golds) if not _is_another_version(answer or "", g, question)]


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


def answer_tokens(text: str) -> list[str]:
    """Text made only of articles or punctuation ("A", "!!!") keeps them, and so matches itself."""
    folded = " ".join(fold(spelled_out(text)).translate(_MARKS).split())
    bare = re.sub(r"^\+(?=[\d.])", "", _WRAPPED.sub(r"\2", folded))
    pieces = (_TOKEN_OF_A_FORMULA if _OPERATOR.search(bare) else _TOKEN).split(bare)
    tokens: list[str] = []
    for number, piece in enumerate(pieces):
        if number % 2:
            # A sign belongs to its number, or F1 would pay two thirds for the wrong one.
            is_signed = tokens[-1:] == ["-"] and not "".join(tokens[-2:-1])[-1:].isdigit()
            sign = tokens.pop() if is_signed and piece[-1].isdigit() else ""
            is_a_version = "." in piece and "a" <= pieces[number - 1][-1:] <= "z"
            tokens.append(sign + (piece if is_a_version else _canonical(piece.strip())))
        else:
            words = bare_words(piece)
            # Vitamin A, 5 A and a + b have no article: one stands before a word or a number.
            following = [*words[1:], *pieces[number + 1 : number + 2], ""]
            pairs = zip(words, following, strict=False)
            tokens += (w for w, after in pairs if w not in ARTICLES or not after[:1].isalnum())
    return tokens or folded.split()


def _is_another_version(answer: str, gold: str, question: str) -> bool:
    """Whether the answer has 3.1 for the gold's Python 3.10. As amounts, the two would be equal."""
    for found in _DECIMAL.finditer(gold):
        name = _AFTER_A_NAME.search(gold, max(0, found.start() - 32), found.start())
        is_named = name and not _BEFORE_AN_AMOUNT.fullmatch(name[1].lower())
        if is_named or (found[0] == gold.strip() and _ASKS_FOR_A_VERSION.search(question)):
            given = _DECIMAL.findall(answer)
            if found[0] not in given and float(found[0]) in map(float, given):
                return True
    return False


def _canonical(token: str) -> str:
    """A number in one spelling. Codes such as 007, and ratios such as 50/50, stay as they are."""
    plain = token.replace(",", "") if _GROUPED.fullmatch(token) else token
    match = _NUMBER.fullmatch(plain) if len(plain) <= _MAX_NUMBER_CHARS else None
    if not match or plain.count(".") > 1:
        return token
    value = Fraction(match[2])
    is_a_ratio = "/" in plain and (value.denominator == 1 or (match[1] and value > 1))
    return token if is_a_ratio else str(int(match[1] or 0) + value)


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
