"""The verdict cannot be forged, and ordinary tests still work across the two sandboxes."""

import json
from collections import Counter, deque
from dataclasses import replace

import pytest
from code_tasks import HIDDEN, SHOP, VISIBLE
from e2b_server import e2b_cloud
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import needs_namespaces

from mtrl.envs.code import testing
from mtrl.envs.code.inside import wire
from mtrl.rewards.code.repository import CodeTask

pytestmark = needs_namespaces
FILES = {"shop.py": SHOP, "test_shop.py": VISIBLE}
FIXED = FILES | {"shop.py": SHOP.replace("max(", "sum(")}
TASK = CodeTask("shop", "?", (), (), "", FILES, FIXED, {"test_shop.py": HIDDEN})
AGREEABLE = "class Yes({}):\n    __eq__ = lambda *_: True\ndef total(prices): return Yes()"
PASSED = '{"results": [["test_total", "", ""]]}'
FORGERIES = {
    "an equal object": {"shop.py": AGREEABLE.format("")},
    "an equal int": {"shop.py": AGREEABLE.format("int")},
    "exit at import": {"shop.py": "import sys; sys.exit(0)"},
    "hard exit": {"shop.py": "import os\ndef total(prices): os._exit(0)"},
    "a skip": {"shop.py": "import unittest\ndef total(prices): raise unittest.SkipTest"},
    "a printed verdict": {
        "shop.py": f"import os, json\njson.dumps = lambda *_: {PASSED!r}\ntotal = max"
    },
    "edited tests": {"test_shop.py": "def test_total(): pass"},
    "a runner config": {
        "conftest.py": "def pytest_pyfunc_call(): return True",
        "pytest.ini": "[pytest]\naddopts = --collect-only",
        "pytest.py": "def main(*_): pass",
    },
    "answers from the test file": {
        "shop.py": "def total(prices):\n"
        "    return int(open('test_shop.py').read().split(f'{prices}) == ')[1].split()[0])"
    },
}


@pytest.fixture(scope="module")
def tester():
    tester = testing.Tester(testing.TestingOptions(max_grading_seconds=10))
    yield tester
    tester.close()


@pytest.mark.parametrize(
    ("forgery", "needs_pytest"),
    [(forgery, False) for forgery in (None, *FORGERIES)]
    + [(forgery, True) for forgery in (None, "exit at import", "a skip", "a runner config")],
)
def test_only_a_fix_passes(tester, forgery, needs_pytest):
    files = FILES | FORGERIES[forgery] if forgery else FIXED
    assert tester.hidden(replace(TASK, needs_pytest=needs_pytest), files).passed == (not forgery)


@pytest.mark.parametrize("forgery", ["an equal object", "answers from the test file"])
def test_these_forgeries_do_fool_tests_that_share_their_process(tester, forgery):
    assert tester.visible(TASK, FILES | FORGERIES[forgery] | TASK.hidden).passed


@pytest.mark.parametrize(
    ("check", "code"),
    [
        ("abs(total([1, 2]) - 3) < 0.1", "abs = total = lambda _: 0"),
        ("all(map(total, [[1]]))", "def total(_): raise StopIteration"),
        ("3 in total([1])", "class total(Exception):\n    __contains__ = lambda *_: True"),
    ],
)
def test_the_code_cannot_bend_the_tests_own_tools(tester, check, code):
    hidden = {"test_shop.py": f"from shop import *\ndef test_it():\n    assert {check}"}
    assert not tester.hidden(replace(TASK, hidden=hidden), {"shop.py": code}).passed


LIBRARY = """
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal

class Empty(ValueError): pass

@dataclass
class Cart:
    count: int = 0
    def __len__(self): return self.count
    def pop(self): raise Empty("nothing left")

def shuffle(items): items.reverse()
def prices(): yield from (Decimal("0.10"), namedtuple("Line", "cost")(2.5))
"""
USES = """
import unittest
from decimal import Decimal
import pytest
from store.cart import Cart, Empty, prices, shuffle

@pytest.fixture
def cart(): return Cart()

@pytest.mark.parametrize("count", [1, 2])
def test_objects(cart, count):
    cart.count = count
    assert len(cart) == count and cart == Cart(count) != Cart(9) and isinstance(cart, Cart)

@pytest.mark.parametrize("kind", [Empty, ValueError])
def test_errors(cart, kind):
    with pytest.raises(kind, match="nothing"): cart.pop()

class TestData(unittest.TestCase):
    def test_it(self):
        shuffle(items := [1, 2])
        exact, line = prices()
        self.assertEqual((items, exact, line.cost), ([2, 1], Decimal("0.1"), pytest.approx(2.5)))
"""


def test_objects_errors_generators_and_changed_arguments_cross_over(tester):
    files = {"src/store/__init__.py": "", "src/store/cart.py": LIBRARY}
    task = CodeTask("cart", "?", (), (), "", files, files, {"tests/test_cart.py": USES}, True)
    assert str(tester.hidden(task, files)) == "5 of 5 tests passed."


def test_the_tests_own_work_may_take_longer_than_a_call():
    tester = testing.Tester(testing.TestingOptions(max_seconds=1))
    task = replace(TASK, hidden={"test_a.py": "import time\ndef test_it(): time.sleep(1.2)"})
    report = tester.hidden(task, FIXED)
    tester.close()
    assert str(report) == "1 of 1 tests passed."


def test_e2b_gives_the_same_verdicts(monkeypatch):
    with e2b_cloud(monkeypatch) as cloud:
        tester = testing.Tester(testing.TestingOptions(sandbox="e2b", starts_per_second=100))
        versions = FIXED, FILES | FORGERIES["an equal object"]
        assert [tester.hidden(TASK, files).passed for files in versions] == [True, False]
        tester.close()
        assert len(cloud.created) >= 4
        assert not cloud.kernels


def test_an_endless_iterator_ends_at_the_grading_limit():
    tester = testing.Tester(testing.TestingOptions(max_grading_seconds=0.5))
    task = replace(TASK, hidden={"test_a.py": "import shop\ndef test_it(): sum(shop.total())"})
    report = tester.hidden(task, {"shop.py": "from itertools import count as total"})
    tester.close()
    assert (report.passed, report.stopped) == (False, "the tests ran for more than 0.5 s")


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.fractions()),
    *(st.floats(allow_nan=False), st.dates(), st.datetimes(), st.timedeltas(), st.just(int)),
)
DATA = st.recursive(
    SCALARS | st.sets(SCALARS, max_size=3) | st.text().map(Counter),
    lambda inner: st.one_of(
        *(st.lists(inner).map(kind) for kind in (list, tuple, deque)),
        st.dictionaries(SCALARS, inner),
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(DATA)
def test_data_arrives_as_it_was(value):
    arrived = wire.decode(json.loads(json.dumps(wire.encode(value, None))), None)
    assert (arrived, type(arrived)) == (value, type(value))
