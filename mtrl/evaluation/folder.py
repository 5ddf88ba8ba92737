"""The folder of an evaluation, from which it can be resumed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mtrl.config.commands import EvalConfig, merge_keys
from mtrl.errors import UsageError, warn_once
from mtrl.evaluation.candidates import Candidate
from mtrl.evaluation.lineage import usual_keys
from mtrl.evaluation.rounds import Played
from mtrl.files.atomic import write_atomically
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.episodes import episode_record
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.folder import (
    EPISODES,
    EVAL_CONFIG,
    JOURNALS,
    PROGRESS,
    RESULT,
    locked,
    require_empty,
    to_json,
    write_config,
)
from mtrl.runs.inputs import changes_between
from mtrl.runs.launch import (
    MACHINE_KEYS,
    agree_on_resuming,
    note_a_new_start,
    parse_keys,
    resumed,
    stored_keys,
)
from mtrl.runtime import launcher
from mtrl.runtime.progress import Progress

_CHAT_API_DEFAULTS = {"max_turn_tokens": 2048, "parallel_episodes": 8}
_MAY_CHANGE = MACHINE_KEYS | {"plot", "max_cost", "key_variable", "against_key_variable"}


def resolve_config(env: str, keys: Mapping[str, Any], out: Path | None, resume: bool) -> EvalConfig:
    if out and (out / EVAL_CONFIG).is_file():
        if not resume:
            raise UsageError(
                f"{out} already holds an evaluation; go on with --resume, or change --out"
            )
        return resumed(EvalConfig, out / EVAL_CONFIG, env, keys, _MAY_CHANGE)
    if resume and not out:
        raise UsageError("resume needs out: the folder of the evaluation to go on with")
    defaults = _CHAT_API_DEFAULTS if keys.get("base_url") or keys.get("against_url") else {}
    keys = merge_keys(usual_keys(env, keys) | defaults, keys)
    if not out:
        return EvalConfig.parse(keys, "eval")
    if launcher.rank_count() == 1:  # ranks must fail together, in agree_on_resuming
        require_empty(out)
    note_a_new_start(out, resume)
    return parse_keys(EvalConfig, keys, "eval")


@contextmanager
def claimed(
    out: Path, env: str, envs: EnvPool, candidates: Sequence[Candidate], progress: Progress
) -> Iterator[None]:
    """The first rank locks the folder, and records what the evaluation is made of."""
    first, *rivals = candidates
    digests = dict(first.inference.digests)
    for rival in rivals:
        digests |= {f"{role} against".strip(): d for role, d in rival.inference.digests.items()}
    fingerprint = Fingerprint.of({first.config.split: envs.by_name}, digests)
    resumes = (out / EVAL_CONFIG).is_file()
    agree_on_resuming(out, resumes, first.inference.ranks, lambda: require_empty(out))
    fingerprint.require_as_in(out)
    with ExitStack() as stack:
        if launcher.is_first_rank():
            stack.enter_context(locked(out))
            write_config(out / EVAL_CONFIG, {"env": env, **stored_keys(first.config)})
            _forget_stale_episodes(out, fingerprint)
            fingerprint.write(out)
            progress.started(out)
        first.inference.ranks.gather(None)  # the others must not read a stale journal
        (out / JOURNALS).mkdir(parents=True, exist_ok=True)
        yield


def write_results(out: Path, played: Played, result: Mapping[str, Any]) -> None:
    records = (episode_record(e, c.phase, None) for c, episodes in played.items() for e in episodes)
    write_atomically(out / EPISODES, b"".join(map(to_json, records)))
    write_atomically(out / RESULT, to_json(result, indent=2))
    (out / PROGRESS).unlink(missing_ok=True)


def _forget_stale_episodes(out: Path, fingerprint: Fingerprint) -> None:
    stored = Fingerprint.read(out)
    if stored and (changed := changes_between(stored.inputs, fingerprint.inputs)):
        warn_once(f"Warning: every task was played anew, since this has changed: {changed}.")
        for journal in (out / JOURNALS).glob("*"):
            journal.unlink()
