"""What torchrun starts: the calls of `mtrl.train` that a JSON file lists, one after another."""

import json
import os
import sys
from pathlib import Path

import mtrl

mtrl.register(Path(__file__).with_name("coin.yaml"))
plan = Path(sys.argv[1])
results = {}
for name, keys in json.loads(plan.read_text()).items():
    try:
        results[name] = mtrl.train("test/coin", **keys)
    except mtrl.UsageError as error:
        results[name] = str(error)
plan.with_name(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
