import signal
import subprocess
import sys
import weakref
from time import sleep

import pytest

from mtrl.runtime.interrupts import no_lost_interrupts


def test_a_ctrl_c_within_a_weak_references_callback_still_arrives():
    class Thing:
        pass

    with pytest.raises(KeyboardInterrupt), no_lost_interrupts():
        weakref.finalize(Thing(), signal.raise_signal, signal.SIGINT)
        for _ in range(500):
            sleep(0.01)


def test_the_public_packages_need_no_import_of_their_own():
    code = "import mtrl; mtrl.envs.ChatEnv, mtrl.rewards.f1, mtrl.trainers.standardise"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
