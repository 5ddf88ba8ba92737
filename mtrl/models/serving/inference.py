"""Sampling policies on an inference server: the user's own, or one that mtrl starts.

The first rank alone talks to the server, one batch at a time.
"""

import logging
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from mtrl.chat.grammars.lark import after_the_thought
from mtrl.config.commands import EvalConfig, TrainConfig
from mtrl.errors import EnvFailure, UsageError
from mtrl.models.inference import LocalInference
from mtrl.models.loading import pick_device
from mtrl.models.policy import Policy
from mtrl.models.serving.check import ServerCheck
from mtrl.models.serving.weights import ServedWeights, Version, has_fused_experts
from mtrl.rollouts.actors import Actor, TokenActor
from mtrl.rollouts.limits import Limits
from mtrl.runtime import launcher
from mtrl.runtime.background import in_background
from mtrl.sampling.sampler import Completion, Draw, SamplingParams
from mtrl.sampling.scheduler import Pending
from mtrl.sampling.servers.client import InferenceClient, MemoryBudget, ServerSpec
from mtrl.sampling.servers.process import Gpus, ServerChoice, ServerProcess, choose_server

SERVER_LOG = "server.log"
_HEADROOM = 0.1  # of a shared GPU, for the start check, a local judge and fragmentation
_T = TypeVar("_T")
_log = logging.getLogger("mtrl")


class ServedInference(LocalInference):
    is_remote = True

    def __init__(
        self,
        policies: Mapping[str, Policy],
        server: InferenceClient,
        folder: Path,
        process: ServerProcess | None,
    ):
        """`process` is that of a server which mtrl has started."""
        super().__init__(policies)
        self._server, self.process = server, process
        self.repeatable, self.can_run_ahead = False, not (process and process.spec.sleeps)
        self.contexts += (self.ranks.once(server.context_limit),)
        self._weights = ServedWeights(server, folder)
        self._requests: set[Future[Any]] = set()

    def check(self, config: TrainConfig | EvalConfig) -> None:
        """Check the server against the trainer. One that shares its GPUs then goes to sleep."""
        if (context := self.contexts[-1]) and context < (config.max_context_tokens or 0):
            notice = "Note: %s takes contexts of at most %d tokens, fewer than max_context_tokens."
            _log.warning(notice, self._server.name, context)
        temperature = config.temperature if isinstance(config, TrainConfig) else 1
        for policy in dict.fromkeys(self.policies.values()):
            ServerCheck(self._server, self._weights, policy).run(temperature)
        self.ranks.once(lambda: self._set_asleep(True))

    def sync(self, version: int | None) -> None:
        for policy in dict.fromkeys(self.policies.values()):
            self._weights.publish(policy, version)
        if not self.can_run_ahead:
            for policy in self.policies.values():
                policy.return_gpu_memory()
            self.ranks.gather(None)  # the server wakes only once every rank has made room

    @contextmanager
    def actors(self) -> Iterator[Mapping[str, Actor]]:
        self._set_asleep(False)
        policies = self.policies.values()
        versions = self._surviving(lambda restarts: self._weights.serve_latest(policies, restarts))
        yield {
            role: TokenActor(policy.renderer, _ServedSampler(self, versions[policy]))
            for role, policy in self.policies.items()
        }
        self._set_asleep(True)

    async def complete(
        self, version: Version, ids: Sequence[int], params: SamplingParams
    ) -> list[Draw]:
        """Each turn is one request, and no request waits for another."""
        seed = int(params.rng().random(len(ids) + 1)[-1] * 2**53)
        grammar = params.grammar
        if grammar and params.begun:  # only the closing of a thought makes a turn pause
            grammar = after_the_thought(grammar)

        def ask(restarts: int) -> list[Draw]:
            with self._weights.loaded(version, restarts):
                return self._server.complete(
                    version.adapter,
                    ids,
                    params.stop_ids,
                    max_tokens=params.max_tokens,
                    temperature=params.temperature,
                    seed=seed,
                    **(self._server.under(grammar) if grammar else {}),
                )

        if self._server.closed.is_set():
            raise CancelledError
        self._requests.add(request := in_background(self._surviving, ask))
        request.add_done_callback(self._requests.discard)
        return await Pending(request, outside="server")

    def close(self) -> None:
        """Batches that were played ahead and never needed are dropped."""
        self._server.closed.set()
        for request in list(self._requests):
            request.cancel()
        # A server that mtrl started may be asleep, and is about to stop anyway.
        self._weights.close(unload=not self.process)

    def _surviving(self, call: Callable[[int], _T]) -> _T:
        process = self.process
        return process.surviving(lambda: call(process.restarts)) if process else call(0)

    def _set_asleep(self, asleep: bool) -> None:
        if self.process:
            self.process.set_asleep(asleep)


@dataclass
class _ServedSampler:
    inference: ServedInference
    version: Version

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion:
        completion = Completion(self.version.step)
        completion.extend(await self.inference.complete(self.version, ids, params), params)
        return completion

    def release(self, cache_key: str) -> None:
        """The server keeps a cache of its own."""


def server_for(
    config: TrainConfig | EvalConfig, ranks: launcher.Ranks, helps: bool
) -> ServerChoice | None:
    """The first rank decides, since the server runs on its machine. No model need be loaded."""
    helps = helps and config.precision != "fp32"  # a server would not keep to it
    return ranks.once(lambda: choose_server(config, find_gpus(config.device), helps))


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
def open_inference(
    choice: ServerChoice | None,
    config: TrainConfig | EvalConfig,
    policies: Mapping[str, Policy],
    weights: Path,
    log: Path,
    later_copies: int = 0,
) -> Iterator[LocalInference]:
    """Sample on the chosen server once it has passed the check, or else in this process.

    The server leaves room for `later_copies` of the trainable weights, such as an optimiser's.
    """
    inference = LocalInference(policies)
    if choice is None:
        yield inference
        return
    with ExitStack() as stack:
        try:
            process = None
            if not choice.url:
                spec = _spec(choice.gpus, config, [*dict.fromkeys(policies.values())], later_copies)
                extra = shlex.split(config.server_args or "")
                process = ServerProcess(choice.kind, choice.program, spec, extra, log)
            client = process.client if process else choice.kind(choice.url or "")
            stack.callback(client.close)
            if process:
                stack.callback(process.stop)
                _log.info("Starting %s%s.", choice.kind.title, _place(process.spec))
                inference.ranks.once(process.start)
            served = ServedInference(policies, client, weights, process)
            stack.callback(served.close)
            served.check(config)
            inference = served
        except (UsageError, EnvFailure) as error:
            if not choice.may_fall_back:
                raise
            stack.close()
            inference.ranks.gather(None)  # the server's memory is free before any rank goes on
            _log.warning("Note: using the built-in sampler, because %s", error)
        yield inference


def _spec(
    gpus: Gpus, config: TrainConfig | EvalConfig, policies: Sequence[Policy], later_copies: int
) -> ServerSpec:
    policy = policies[0]
    if policy.quantized or (policy.lora_rank != 0 and not policy.is_as_its_source):
        raise UsageError(
            f"a server would load {policy.source}, whose weights are not those in use here; "
            "use --sampler local"
        )
    model = policy.model.config.get_text_config()
    heads = [getattr(model, f"num_{kind}_heads", None) for kind in ("attention", "key_value")]
    taken = gpus.for_server(config.server_gpus, [count for count in heads if count] or [1])
    shares = bool(taken) and taken[0] in gpus.training
    return ServerSpec(
        model=policy.source,
        # The servers' LoRA kernels take only 16 bits.
        dtype="bfloat16" if policy.bf16 else "float16" if policy.lora_rank else "float32",
        lora_rank=policy.lora_rank,
        adapters=len(policies),
        fused_experts=has_fused_experts(policy),
        context=config.max_context_tokens and Limits.of(config, policy.max_positions).context,
        gpus=taken,
        memory=_budget(policy, later_copies * len(policies)) if shares else None,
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
