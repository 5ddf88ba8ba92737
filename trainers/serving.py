"""Setting a policy up on an inference server: the user's own, or one that mtrl starts."""

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from mtrl import launcher
from mtrl.config import EvalConfig, TrainConfig
from mtrl.errors import EnvFailure, UsageError
from mtrl.models.loading import pick_device
from mtrl.models.policy import Policy
from mtrl.models.ranks import Ranks
from mtrl.rollouts.inference import MemoryBudget, ServerSpec
from mtrl.rollouts.server_choice import Gpus, ServerChoice, choose_server
from mtrl.rollouts.server_process import ServerProcess
from mtrl.trainers.arena import token_limits
from mtrl.trainers.served_arena import ServedArena
from mtrl.trainers.served_weights import has_fused_experts

SERVER_LOG = "server.log"
SEVERAL_MODELS = (
    "it works with one role only; make all roles but one scripted or served, "
    "as in --models.teller scripted"
)
_HEADROOM = 0.1  # of a shared GPU, for the start check, a local judge and fragmentation
_log = logging.getLogger("mtrl")


def server_for(
    config: TrainConfig | EvalConfig, ranks: Ranks, obstacle: str | None, helps: bool
) -> ServerChoice | None:
    """The first rank decides, since the server runs on its machine. No model need be loaded."""
    helps = helps and config.precision != "fp32"  # a server would not keep to it
    return ranks.once(lambda: choose_server(config, find_gpus(config.device), obstacle, helps))


def find_gpus(device: str) -> Gpus:
    if pick_device(device).type != "cuda":
        return Gpus()
    count, ranks = torch.cuda.device_count(), launcher.rank_count()
    here = min(count, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    return Gpus.visible(count, range(here) if ranks > 1 else [torch.cuda.current_device()])


def free_memory() -> tuple[int, int]:
    """The free and the total bytes of this rank's GPU."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()


@contextmanager
def served_arena(
    choice: ServerChoice,
    config: TrainConfig | EvalConfig,
    policy: Policy,
    weights: Path,
    log: Path,
    later_copies: int = 0,
) -> Iterator[ServedArena | None]:
    """An arena on a server that has passed the check; or None, to use the built-in sampler.

    The trainer will yet allocate `later_copies` of its trainable weights, as for its optimiser.
    """
    with ExitStack() as stack:
        arena: ServedArena | None
        try:
            process = None
            if choice.url:
                client = stack.enter_context(closing(choice.kind(choice.url)))
            else:
                spec = _spec(choice.gpus, config, policy, later_copies)
                extra = shlex.split(config.server_args or "")
                process = ServerProcess(choice.kind, choice.program, spec, extra, log)
                client = stack.enter_context(closing(process.client))
                stack.callback(process.stop)
                _log.info("Starting %s%s.", choice.kind.title, _place(spec))
                policy.ranks.once(process.start)
            arena = ServedArena(config, policy, client, weights, process)
            stack.callback(arena.close)
            arena.check(config.temperature if isinstance(config, TrainConfig) else 1)
        except (UsageError, EnvFailure) as error:
            if not choice.may_fall_back:
                raise
            stack.close()
            policy.ranks.gather(None)  # the server's memory is free before any rank goes on
            _log.warning("Note: using the built-in sampler, because %s", error)
            arena = None
        yield arena


def _spec(
    gpus: Gpus, config: TrainConfig | EvalConfig, policy: Policy, later_copies: int
) -> ServerSpec:
    model = policy.model.config.get_text_config()
    heads = [getattr(model, f"num_{kind}_heads", None) for kind in ("attention", "key_value")]
    own = gpus.for_server(config.server_gpus, [count for count in heads if count] or [1])
    shares = bool(own) and own[0] in gpus.training
    return ServerSpec(
        model=policy.source,
        # The servers' LoRA kernels take only 16 bits.
        dtype="bfloat16" if policy.bf16 else "float16" if policy.lora_rank else "float32",
        lora_rank=policy.lora_rank,
        fused_experts=has_fused_experts(policy),
        context=token_limits(config, policy).context if config.max_context_tokens else None,
        gpus=own,
        memory=_budget(policy, later_copies) if shares else None,
        sleeps=shares and isinstance(config, TrainConfig),
    )


def _budget(policy: Policy, later_copies: int) -> MemoryBudget:
    """What the trainer leaves between updates. Its activations come while the server sleeps."""
    free, total = min(policy.ranks.gather(free_memory()))
    trainable = max(policy.ranks.gather(sum(w.nbytes for w in policy.trainable.values())))
    allowed = free - later_copies * trainable - int(_HEADROOM * total)
    if allowed < total / 100:
        raise UsageError(
            "the trainer leaves no memory for a server on its GPU; give the server a spare GPU, "
            "train a LoRA, or use --sampler local"
        )
    return MemoryBudget(allowed, free, total)


def _place(spec: ServerSpec) -> str:
    if not spec.gpus:
        return ""
    gpus = f"GPU{'s' * (len(spec.gpus) > 1)} {', '.join(spec.gpus)}"
    return f" on {gpus}, taking turns with the trainer" if spec.sleeps else f" on {gpus}"
