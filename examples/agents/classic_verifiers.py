"""A package in verifiers' classic API, as the program of `mtrl/agent`. It needs verifiers 0.3.

classic_verifiers.py PACKAGE tasks    prints the package's tasks, for --data
classic_verifiers.py PACKAGE          plays one of them, for --options.command
"""

import asyncio
import json
import os
import sys
from typing import Any

import verifiers

vf: Any = verifiers
env = vf.load_environment(sys.argv[1])
rows = env.get_dataset()
if sys.argv[2:] == ["tasks"]:
    for index, row in enumerate(rows):
        print(json.dumps({"question": row["prompt"][-1]["content"], "index": index}))
else:
    row = rows[json.loads(os.environ["MTRL_TASK"])["info"]["index"]]
    client = vf.ClientConfig(
        api_base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY"
    )
    rollout = asyncio.run(env.run_rollout(row, client, "policy", {}))
    if rollout["error"]:
        sys.exit(str(rollout["error"]))
    print(rollout["reward"])
