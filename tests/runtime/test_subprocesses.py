import os

import pytest

from mtrl.runtime.subprocesses import SubprocessPool

PROGRAM = """
import os
def run(code):
    print("noise")
    return eval(code)
"""


@pytest.fixture
def make_pool(tmp_path):
    def make(program=PROGRAM):
        (tmp_path / "program.py").write_text(program)
        return SubprocessPool(tmp_path / "program.py", "run", size=1, needs_packages=False)

    return make


@pytest.mark.parametrize(
    ("code", "seconds", "error"),
    [("sum(iter(int, 1))", 0.1, TimeoutError), ("os._exit(3)", 60, ChildProcessError)],
)
def test_a_process_is_reused_until_a_call_ends_it(make_pool, code, seconds, error):
    pool = make_pool()
    first = pool.call(60, "os.getpid()")
    assert pool.call(60, "os.getpid()") == first != os.getpid()
    with pytest.raises(error):
        pool.call(seconds, code)
    assert pool.call(60, "os.getpid()") != first


def test_a_failed_start_is_not_blamed_on_the_call(make_pool):
    with pytest.raises(OSError, match="status 1 at its start") as raised:
        make_pool("import no_such_module").call(60, "1")
    assert type(raised.value) is OSError
