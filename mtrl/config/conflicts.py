"""What cannot be combined. It is refused here, before any model loads, and nowhere else."""

from collections.abc import Mapping, Sequence

from mtrl.config.commands import EvalConfig, ModelConfig, TrainConfig
from mtrl.errors import UsageError
from mtrl.runtime import launcher

TRL, SERVER, CHAT_API = "`trl-grpo` or `trl-mt-grpo`", "vLLM or SGLang", "a chat API"
RANKS, ROLES, MODELS = "several ranks", "several roles", "a model for each role"
BUDGETS, COMPARE = "thinking budgets", "`mtrl compare`"
_SWITCHES = (
    *("branching", "segment_turns", "solved_prefixes", "kl_coef"),
    *("partner_pool", "self_play", "load_in_4bit", "fsdp"),
)

CONFLICTS: list[tuple[str, Sequence[str], str]] = [
    (
        TRL,
        ["`branching`", "`segment_turns`", SERVER, RANKS, ROLES],
        "TRL takes whole episodes of one role, from the built-in sampler, in one process",
    ),
    ("`trl-sft`", [RANKS], "it runs in one process"),
    (TRL, ["`kl_coef`"], "TRL's reference would be the model from before the warm-up"),
    (
        "`segment_turns`",
        ["`journal: false`"],
        "unfinished episodes are resumed from their journals",
    ),
    ("`segment_turns`", ["`partner_pool`"], "a partner would change in the middle of an episode"),
    (
        "`solved_prefixes`",
        ["`segment_turns`", ROLES, TRL],
        "it rolls out whole episodes of one role again, once their group has ended",
    ),
    ("`self_play`", [MODELS], "one model plays every role, so give it as model"),
    (SERVER, [MODELS], "a server holds one model, with a LoRA for each role"),
    (
        "`load_in_4bit`",
        ["`lora_rank: 0`", "`fsdp`", SERVER],
        "weights in 4 bits are frozen, and whole, in mtrl's own process",
    ),
    (CHAT_API, [BUDGETS], "only a local model's thought can be closed for it"),
    (COMPARE, [RANKS], "it starts its own workers, so run it without torchrun"),
]
"""A feature, those that it excludes, and why. docs/reference/trainers.md has the same table."""

Features = Mapping[str, str]
"""Those in use, each with the words in which the user asked for it."""


def features_of(config: ModelConfig, roles: Sequence[str], own_models: bool = False) -> Features:
    """`own_models` says that the roles' weights cannot all be loaded into one server."""
    used = {f"`{name}`": name for name in _SWITCHES if getattr(config, name, None)}
    used |= {ROLES: ROLES} if len(roles) > 1 else {}
    used |= {RANKS: RANKS} if launcher.rank_count() > 1 else {}
    used |= {MODELS: MODELS} if own_models else {}
    if isinstance(config, TrainConfig | EvalConfig):
        kind, url = config.running_server or (config.sampler, None)
        if kind not in ("auto", "local"):
            used[SERVER] = f"{kind}_url" if url else f"sampler {kind}"
    if isinstance(config, TrainConfig):
        is_trl = config.trainer in ("trl-grpo", "trl-mt-grpo")
        used[TRL if is_trl else f"`{config.trainer}`"] = f"the trainer {config.trainer}"
        used |= {"`lora_rank: 0`": "lora_rank 0"} if not config.lora_rank else {}
        used |= {"`journal: false`": "journal: false"} if config.journal is False else {}
        used |= {MODELS: "models"} if config.self_play and set(roles) & set(config.models) else {}
    if isinstance(config, EvalConfig):
        if config.base_url:
            used[CHAT_API] = "base_url"
            used.pop(SERVER, None)  # the settings that would start one get a notice
        budgets = config.thinking_budget, config.episode_thinking_budget, config.sweep or None
        used |= {BUDGETS: BUDGETS} if budgets != (None, None, None) else {}
    return used


def conflict_in(used: Features) -> str | None:
    for first, others, reason in CONFLICTS:
        for second in others:
            if first in used and second in used:
                return f"{used[first]} cannot be combined with {used[second]}: {reason}"
    return None


def refuse_conflicts(used: Features) -> None:
    if conflict := conflict_in(used):
        raise UsageError(conflict)
