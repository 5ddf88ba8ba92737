"""Writing a trained model for others to load and serve: its weights, its adapter and its card."""

import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from mtrl.chat.actions import as_message, message_text, parse_action
from mtrl.chat.renderers.base import Renderer, message_of
from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_folder
from mtrl.models.policy import Policy
from mtrl.models.sources import config_of, load_policies, load_policy
from mtrl.registry import BUNDLES, members_of
from mtrl.rollouts.environments import is_fixed
from mtrl.runs.checkpoints import Checkpoints, read_state
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import ADAPTER, TRAINED_ON, RunFolder, require_empty, to_json
from mtrl.runs.trained_tasks import trained_on
from mtrl.types import Action, ToolCall

CARD = "README.md"
Trained = Mapping[str, tuple[Policy, dict[str, Tensor]]]
"""Each policy with its whole trainable weights, by subfolder. The first role has none."""
_STAGES = {"base": "Before the warm-up", "warmup": "After the warm-up", "final": "At the end"}
_UNDER_A_GRAMMAR = (
    "**Serve it under a grammar.** It was trained with its schemas enforced, and so it has not "
    "learned to keep them by itself. Use a server that enforces `strict`, `tool_choice` and "
    "`response_format`, which `transformers serve` does not."
)


def write_models(
    trained: Trained,
    run: RunFolder,
    model: Path,
    adapter: Path,
    scores: Mapping[str, Any],
    when: str,
) -> None:
    """It merges the LoRAs, and so ends training. `when` says which weights these are."""
    record = to_json({"questions": sorted(trained_on([run.path]))})
    with ExitStack() as stack:
        drafts = {model: stack.enter_context(atomic_folder(model))}
        for folder, (policy, weights) in trained.items():
            if policy.has_an_adapter:
                if adapter not in drafts:
                    inside = adapter.parent == model and drafts[model] / adapter.name
                    drafts[adapter] = inside or stack.enter_context(atomic_folder(adapter))
                policy.publish(weights, drafts[adapter] / folder)
                policy.save_tokenizer(drafts[adapter] / folder)
            card = _card(policy, run, folder, scores, when)
            policy.export(weights, drafts[model] / folder)
            (drafts[model] / folder / CARD).write_text(card, encoding="utf-8")
            for draft in filter(Path.is_dir, (root / folder for root in drafts.values())):
                (draft / TRAINED_ON).write_bytes(record)


def export_checkpoint(path: Path, which: str, out: Path) -> dict[str, Any]:
    """`which` is best, last, warmup, or a step's number."""
    run = RunFolder.existing(path)
    checkpoint = Checkpoints(run).named(which)
    require_empty(out)
    if not out.resolve().parent.is_dir():
        raise UsageError(f"{out}: the folder that should hold it does not exist")
    env, config = config_of(run)
    partners = {role: player for role, player in config.models.items() if is_fixed(player)}
    keys = {"model": str(checkpoint), "models": partners, "prefix_tree": False}
    keys |= {"device": "cpu", "precision": "fp32", "fsdp": False, "kv_cache_gb": None}
    config, has_one_policy = config.model_copy(update=keys), not any(checkpoint.glob("*/*"))
    if has_one_policy and not all(name in BUNDLES for name in members_of(env) or [env]):
        policies = {"": load_policy(env, config)}  # its environment came from Python
    else:
        policies = load_policies(env, config)
    trained: dict[str, tuple[Policy, dict[str, Tensor]]] = {}
    for role, policy in policies.items():
        if not trained or (checkpoint / role).is_dir():
            trained[role if trained else ""] = policy, dict(policy.trainable)
    state = read_state(checkpoint)
    when = f"after step {state.steps}" if state.steps else "after the warm-up"
    has_an_adapter = any(policy.has_an_adapter for policy in policies.values())
    earlier = {stage: score for stage, score in state.scores.items() if stage != "final"}
    write_models(trained, run, out.resolve(), out.resolve() / ADAPTER, earlier, when)
    adapter = str(out / ADAPTER) if has_an_adapter else None
    return {"out": str(out), "checkpoint": str(checkpoint), "adapter": adapter}


def _card(policy: Policy, run: RunFolder, role: str, scores: Mapping[str, Any], when: str) -> str:
    env, config = config_of(run)
    played = [e for e in read_episodes(run, "base") if e.messages and role in ("", e.role)]
    episode, in_tags = played[0] if played else None, policy.renderer.tool_format == "tags"
    hub_name = "" if Path(policy.source).exists() else f"base_model: {policy.source}\n"
    model, trainer = (_without_folders(name) for name in (config.model, config.trainer))
    commands = ['transformers serve "$PWD"']
    if _calls_as_hermes(policy.renderer):
        commands.append('vllm serve "$PWD" --enable-auto-tool-choice --tool-call-parser hermes')
    sections = [
        f"---\nlibrary_name: transformers\n{hub_name}tags: [mtrl]\n---",
        f"# A model for {env}",
        f"mtrl trained `{model}` with `{trainer}`. These are its weights {when}.",
        "## Serving it",
        "In the folder that holds this card, run:",
        _fenced("\n".join(commands), "sh"),
        (
            "It calls tools in mtrl's tags, and its chat template writes them as in training."
            if in_tags
            else "It calls tools in its family's own format."
        )
        + " Give it this system prompt and these tools.",
    ]
    if any(turn.grammar for each in played for turn in each.turns):
        sections.append(_UNDER_A_GRAMMAR)
    if episode and episode.messages[0]["role"] == "system":
        sections += ["## System prompt", _fenced(message_text(episode.messages[0]), "text")]
    if episode and episode.tools:
        sections += [
            "## Tools",
            _fenced(json.dumps(episode.tools, indent=2, ensure_ascii=False), "json"),
        ]
    rows = [
        f"| {_STAGES[stage]} | {s['success']:.1%} | {s['episodes'] + s['failed_episodes']} |"
        for stage, s in scores.items()
    ]
    table = "\n".join(["| Weights | Success | Tasks |", "|---|---|---|", *rows])
    split = "held-out" if config.eval_split == "test" else "training"
    sections += ["## Scores", f"They are greedy, on {split} tasks.", table]
    return "\n\n".join(sections) + "\n"


def _without_folders(name: str) -> str:
    """A local path says nothing to the card's readers, and may give away a user's name."""
    return Path(name).name if Path(name).is_absolute() else name


def _calls_as_hermes(renderer: Renderer) -> bool:
    """Whether it writes calls in the Hermes format, as mtrl's tags do."""
    call = ToolCall("look_up", {"text": "a"})
    said = as_message(Action("", calls=(call,)), ["call00000"])
    [turn] = renderer.turns([message_of("user", "?"), said])
    return parse_action(renderer.text(turn)).calls == (call,)


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any that the text holds."""
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"
