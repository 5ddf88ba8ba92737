"""Without a GPU, benchmarks/gpu.py takes every path at toy sizes."""

import json
import subprocess
import sys

import pytest
from scripted import ROOT


@pytest.mark.slow
def test_every_kind_of_part_runs():
    """1.5B and 7B differ from 0.5B only in their shapes."""
    parts = "host", "0.5B", "trl", "tiny"
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--json", "--minutes=30", "--parts"]
    done = subprocess.run([*command, *parts], capture_output=True, text=True)
    figures = json.loads(done.stdout)
    assert (figures["failed"], done.returncode) == ([], 0), done.stderr[-3000:]
    assert figures["0.5B"]["decoding"]["tokens_per_second"] > 0
    assert figures["trl"]["step"]["mtrl"]["turns"] == figures["trl"]["step"]["trl"]["turns"]
