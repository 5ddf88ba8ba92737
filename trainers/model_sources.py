"""What `model` may name besides a hub model or a model's folder: a run, or a checkpoint."""

from pathlib import Path

from mtrl.config import ModelConfig, TrainConfig
from mtrl.errors import UsageError
from mtrl.models.policy import Policy
from mtrl.runs.checkpoints import STATE, WEIGHTS, Checkpoints
from mtrl.runs.folder import CONFIG, MODEL, RunFolder


def load_policy(config: ModelConfig, lora_rank: int | None = None) -> Policy:
    """A finished run gives its `model/`, an unfinished one its latest checkpoint."""
    path = Path(config.model).expanduser()
    if RunFolder(path).is_run:
        found = path / MODEL if (path / MODEL).is_dir() else Checkpoints(RunFolder(path)).latest()
        if found is None:
            raise UsageError(f"the run {path} has no checkpoint yet")
        path = found
    if not (path / STATE).is_file():
        source = str(path) if path.exists() else config.model
        return Policy(config.model_copy(update={"model": source}), lora_rank, config.seed)

    run = RunFolder.existing(path.resolve().parent.parent)
    if lora_rank is not None:
        raise UsageError(
            f"{path} is a checkpoint, which can be scored but not trained from; "
            f"finish its run with --resume --out {run.path}"
        )
    saved = run.read_config()
    saved.pop("env", None)
    trained = TrainConfig.parse(saved, str(run.path / CONFIG))
    policy = load_policy(config.model_copy(update={"model": trained.model}), trained.lora_rank)
    policy.load_trainable(path / WEIGHTS)
    return policy
