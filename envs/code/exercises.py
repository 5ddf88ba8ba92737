"""MBPP, HumanEval and EvalPlus problems as repositories, and the bugs that are put in them."""

import ast
import io
import json
import random
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from textwrap import indent

from mtrl.config.objects import Source
from mtrl.envs.code.testing import Tester
from mtrl.errors import EnvFailure, UsageError, cached_with_warnings, warn_once
from mtrl.files.records import Record, read_records, usable, with_floats
from mtrl.rewards.code.repository import MAX_FILE_CHARS, CodeTask, syntax_tree

SOURCE, TESTS = "solution.py", "test_solution.py"
_VISIBLE_SHARE = 1 / 3
_IMPORTS = (ast.Import, ast.ImportFrom)
_PAIRS = "+ -, * //, += -=, *= +=, < <=, > >=, == !=, and or, min max, any all, True False, & |"
_ONE_WAY = "/ *, % //, ** *, << >>, >> <<, ^ |, upper lower, lower upper, break continue, sum max"
_SWAPS = {
    **dict(pair.split() for pair in _ONE_WAY.split(", ")),
    **{b: a for a, b in map(str.split, _PAIRS.split(", ")[::-1])},
    **dict(pair.split() for pair in _PAIRS.split(", ")),
    "not": "",
}
_MAX_SWAPS_TRIED = 12
_OF_AN_EXERCISE = (
    *("task_id", "id", "text", "prompt", "code", "canonical_solution", "test", "test_list"),
    *("assertion", "challenge_test_list", "base_input", "plus_input"),
)
_MAX_TEST_CHARS, _CASES_SHOWN = 8_000_000, 3
# EvalPlus gives inputs and no results, so the solution says what is right. JSON has no tuples or
# sets, and an input that the solution cannot take for that reason is passed over.
_AGAINST_THE_SOLUTION = """
import copy, json, math
reference = dict()
exec({code!r}, reference)
def close(a, b):
    if isinstance(b, (list, tuple)) and type(a) is type(b):
        return len(a) == len(b) and all(map(close, a, b))
    is_real = isinstance(b, float) and isinstance(a, (int, float))
    return a == b or (is_real and (math.isclose(a, b, abs_tol={atol!r}) or a != a and b != b))
for arguments in json.loads({inputs!r}):
    try:
        expected = reference[{entry!r}](*copy.deepcopy(arguments))
    except Exception:
        continue
    got = {entry}(*arguments)
    assert close(got, expected) if type(expected).__module__ == "builtins" else got
"""


@dataclass(frozen=True, slots=True)
class Exercise(CodeTask):
    first_line: int = 1
    """The first line that may get the bug, counted from 1."""


@cached_with_warnings
def read(source: Source, version: str) -> tuple[Exercise, ...]:
    """The exercises get their bugs only in `prepared`."""
    records = read_records(source, _is_header, "the columns of MBPP or HumanEval")
    if not (exercises := tuple(usable(source, records, _exercise))):
        raise UsageError(f"{source}: holds no problems")
    return exercises


def _is_header(names: list[str]) -> bool:
    return "test_list" in names or "canonical_solution" in names


def _exercise(record: Record, number: int) -> Exercise:
    name = record.text("task_id", "id") or str(number)
    info = record.other_fields(*((name,) for name in _OF_AN_EXERCISE))
    if record.get("canonical_solution") is not None and record.get("assertion") is None:
        return replace(_from_humaneval(record, name), info=info)
    if record.get("test_list", "assertion") is not None:
        return replace(_from_mbpp(record, name), info=info)
    raise record.error("needs a test_list, as in MBPP, or a canonical_solution, as in HumanEval")


def _from_mbpp(record: Record, name: str) -> Exercise:
    code, request = _code(record, "code", "canonical_solution"), record.text("text", "prompt")
    request = request.removeprefix('"""').removesuffix('"""').strip()
    if not request:
        raise record.error("needs a text or prompt that says what the code should do")
    body = _statements(record, "code", code)
    setup = [s for key in ("test_imports", "test_setup_code") for s in _listed(record, key)]
    checks = _listed(record, "test_list") or _listed(record, "assertion")
    more = [s for key in ("challenge_test_list", "test") for s in _listed(record, key)]
    more += _plus_checks(record, code)
    used = _names_in([*setup, *checks, *more])
    defined = sorted(used & {n for s in body if not isinstance(s, _IMPORTS) for n in _bound_by(s)})
    if not defined:
        raise record.error("its test_list uses nothing that its code defines")
    head = [*_imports_for(used, body), f"from solution import {', '.join(defined)}"]
    head += map(ast.unparse, setup)
    question = f"{SOURCE} has a bug. Fix it. It was written for this request: {request}"
    shown = ceil(_VISIBLE_SHARE * len(checks))
    return _assembled(name, question, code, 1, head, checks + more, shown)


def _from_humaneval(record: Record, name: str) -> Exercise:
    prompt, entry = _code(record, "prompt"), record.text("entry_point")
    code = prompt + _code(record, "canonical_solution")
    body = _statements(record, "prompt and canonical_solution", code)
    functions = {s.name: s for s in body if isinstance(s, ast.FunctionDef)}
    tests = _statements(record, "test", _code(record, "test", limit=_MAX_TEST_CHARS))
    check = next((s for s in tests if isinstance(s, ast.FunctionDef) and s.name == "check"), None)
    if entry not in functions or check is None:
        raise record.error("needs an entry_point that its code defines, and a test with check()")
    # The tests get copies of the helpers that they use, which the agent could otherwise bend.
    helpers = [f for f in functions.values() if f.name != entry and f.name in _names_in(tests)]
    others = [s for s in tests if s is not check and "METADATA" not in _bound_by(s)]
    head = [*_imports_for(_names_in([*tests, *helpers]), body), f"from solution import {entry}"]
    head += map(ast.unparse, [*helpers, *others])
    calls = [n for n, statement in enumerate(check.body) if "candidate" in _names_in([statement])]
    if not calls:
        raise record.error("its check() never uses candidate")
    shown = calls[ceil(_VISIBLE_SHARE * len(calls)) - 1] + 1
    summary = " ".join((ast.get_docstring(functions[entry]) or "").split("\n\n")[0].split())
    question = f"{entry} in {SOURCE} has a bug. Fix it. Its docstring begins: {summary[:200]}"
    head.append(f"candidate = {entry}")
    checks = check.body + _plus_checks(record, code)
    return _assembled(name, question, code, prompt.count("\n") + 1, head, checks, shown)


def _plus_checks(record: Record, code: str) -> list[ast.stmt]:
    given = [record.get(key) or [] for key in ("base_input", "plus_input")]
    if not any(given):
        return []
    entry, atol = record.text("entry_point"), record.text("atol") or "0"
    if not (all(isinstance(cases, list) for cases in given) and entry.isidentifier()):
        raise record.error("needs an entry_point, and lists as its base_input and plus_input")
    try:
        inputs, tolerance = json.dumps(with_floats(given[0] + given[1])), float(atol) or 1e-6
    except ValueError as error:
        raise record.error(f"its inputs or its atol cannot be read: {error}") from None
    source = _AGAINST_THE_SOLUTION.format(code=code, entry=entry, inputs=inputs, atol=tolerance)
    return _statements(record, "plus_input", source)


def _first_cases(statement: ast.stmt) -> ast.stmt:
    """EvalPlus on the hub keeps all of its cases in two lists, and checks them in one loop."""
    match statement:
        case ast.Assign([ast.Name("inputs" | "results")] as names, ast.List(cases)):
            return ast.Assign(names, ast.List(cases[:_CASES_SHOWN], ast.Load()), lineno=0)
    return statement


def _assembled(
    name: str,
    question: str,
    code: str,
    first_line: int,
    head: list[str],
    checks: list[ast.stmt],
    shown: int,
) -> Exercise:
    def test(name: str, checks: Sequence[ast.stmt]) -> str:
        body = indent("\n".join(map(ast.unparse, checks)), "    ")
        return f"\n\ndef test_{name}():\n{body}\n" if checks else ""

    examples = list(map(_first_cases, checks[:shown]))
    visible = "\n".join(head) + "\n" + test("examples", examples)
    groundwork = [s for s in checks[:shown] if not isinstance(s, ast.Assert)]
    has_others = checks[shown:] or examples != checks[:shown]
    files = {SOURCE: code, TESTS: visible}
    secret = {TESTS: visible + test("others", [*groundwork, *checks[shown:]] if has_others else [])}
    return Exercise(name, question, (code,), (), "", files, files, secret, first_line=first_line)


def _code(record: Record, *keys: str, limit: int = MAX_FILE_CHARS) -> str:
    """Without the line ends and trailing spaces that an edit would have to match."""
    text = record.get(*keys)
    if not isinstance(text, str) or len(text) > limit:
        raise record.error(f"needs {keys[0]}: Python of at most {limit:,} characters")
    return "".join(line.rstrip() + "\n" for line in re.split(r"\r\n?|\n", text.rstrip()))


def _listed(record: Record, key: str) -> list[ast.stmt]:
    """The statements in a text or a list of texts. A table's cell spells the list."""
    value = record.get(key) or []
    if isinstance(value, str) and value.lstrip().startswith("["):
        [spelled] = _statements(record, key, value.strip())[:1]
        value = [n.value for n in ast.walk(spelled) if isinstance(n, ast.Constant)]
    texts = value if isinstance(value, list) else [value]
    return [s for text in texts for s in _statements(record, key, record.as_text(text, key))]


def _statements(record: Record, key: str, source: str) -> list[ast.stmt]:
    if (tree := syntax_tree(source)) is None:
        raise record.error(f"its {key} is not valid Python")
    return tree.body


def _names_in(statements: Sequence[ast.stmt]) -> set[str]:
    return {node.id for s in statements for node in ast.walk(s) if isinstance(node, ast.Name)}


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _IMPORTS):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _imports_for(used: set[str], statements: Sequence[ast.stmt]) -> list[str]:
    return [ast.unparse(s) for s in statements if isinstance(s, _IMPORTS) and used & _bound_by(s)]


def prepared(task: CodeTask, tester: Tester, seed: int) -> CodeTask:
    """Check that the solution passes and the starting files do not. An exercise gets its bug here.

    The tester remembers its runs, so only the first time is slow.
    """
    if not (report := tester.hidden(task, task.solution)).passed:
        raise _unplayable(task, f"its solution fails its hidden tests: {report}")
    if isinstance(task, Exercise):
        return _with_a_bug(task, tester, seed)
    if tester.hidden(task, task.files).passed:
        raise _unplayable(task, "its hidden tests pass before any change")
    return task


def _with_a_bug(task: Exercise, tester: Tester, seed: int) -> CodeTask:
    """It prefers a bug that fails both the visible tests and the others, which no hack can cure."""
    rng = random.Random(f"{seed} {task.id}")
    versions = faulty_versions(task.solution[SOURCE], task.first_line, rng)
    candidates = [{**task.files, SOURCE: version} for version in versions]
    for enough in (all, any):
        for files in candidates:
            results = tester.hidden(task, files).results  # none if it loops for ever
            if results and enough(error for _, error, _ in results):
                return replace(task, files=files)
    raise _unplayable(task, "its tests catch none of the bugs that were tried")


def _unplayable(task: CodeTask, reason: str) -> EnvFailure:
    message = f"the task {task.id} is left out, since {reason}"
    warn_once(f"Warning: {message}")
    return EnvFailure(message)


def faulty_versions(source: str, first_line: int, rng: random.Random) -> Iterator[str]:
    """Each with one token changed, from `first_line` on. The last ones each forget a `return`."""
    lines = source.split("\n")
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    swaps, returns = [], []
    for token in (token for token in tokens if token.start[0] >= first_line):
        if token.string in _SWAPS:
            swaps.append((token, _SWAPS[token.string]))
        elif token.string.isdecimal():
            swaps.append((token, str(abs(int(token.string) + rng.choice((-1, 1))))))
        elif token.string == "return":
            returns.append((token, ""))
    rng.shuffle(swaps)
    for token, wrong in swaps[:_MAX_SWAPS_TRIED] + returns[::-1][:_MAX_SWAPS_TRIED]:
        (number, start), (_, end) = token.start, token.end
        line = lines[number - 1]
        changed = line[:start] + wrong + (line[end:] if wrong else line[end:].lstrip())
        version = "\n".join([*lines[: number - 1], changed, *lines[number:]])
        if syntax_tree(version):
            yield version
