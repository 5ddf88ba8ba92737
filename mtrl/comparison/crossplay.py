"""`mtrl crossplay`: each run's first role with each run's second.

Partners that do well together and badly apart have come to a convention of their own.
"""

from pathlib import Path
from statistics import fmean
from typing import Any

from mtrl.comparison.config import CrossplayConfig
from mtrl.config.commands import EvalConfig
from mtrl.errors import UsageError
from mtrl.evaluation.api import run_evaluation
from mtrl.rollouts.environments import roles_of
from mtrl.runs.checkpoints import Checkpoints
from mtrl.runs.folder import RunFolder
from mtrl.runtime.progress import Progress


def run_crossplay(env: str, config: CrossplayConfig, progress: Progress) -> dict[str, Any]:
    if len(roles := roles_of(env)) != 2:
        raise UsageError(f"crossplay takes a game of two roles, which {env} is not")
    players: list[str] = []
    for name in config.runs:
        run = RunFolder(Path(name).expanduser())
        players += map(str, Checkpoints(run).all() if config.checkpoints and run.is_run else ())
        players.append(name)
    keys = config.model_dump(exclude_unset=True, include=set(EvalConfig.model_fields))

    def cell(*pair: str) -> dict[str, Any]:
        paired = keys | {"models": dict(zip(roles, pair, strict=True))}
        return run_evaluation(env, paired, None, False, progress)

    cells = [[cell(row, column) for column in players] for row in players]
    success = [[scores["success"] for scores in row] for row in cells]
    finals = [players.index(name) for name in config.runs]
    apart = [success[a][b] for a in finals for b in finals if a != b]
    warnings = [warning for row in cells for scores in row for warning in scores["warnings"]]
    return {
        "env": env,
        "misleading": any(scores["misleading"] for row in cells for scores in row),
        "warnings": list(dict.fromkeys(warnings)),
        "roles": list(roles),
        "players": players,
        "episodes": cells[0][0]["episodes"],
        "success": success,
        "rewards": {
            role: [[scores["roles"].get(role, {}).get("reward") for scores in row] for row in cells]
            for role in roles
        },
        "together": fmean(success[n][n] for n in finals),
        "apart": fmean(apart) if apart else None,
    }
