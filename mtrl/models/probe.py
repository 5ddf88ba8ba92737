"""Trying the prefix tree on the model in hand."""

import logging
from typing import Any

import torch

from mtrl.models.attention import TreePass, taking_trees
from mtrl.models.block_attention import BlockAttention, plan
from mtrl.models.tree import PrefixTree

_log = logging.getLogger("mtrl")
_SEQUENCES = ([5, 9, 7, 11, 6, 8], [5, 9, 12, 10, 13, 7])


def takes_trees(model: Any) -> bool:
    """Whether a tree reproduces the model's own logits. If not, say so."""
    try:
        _try_tree(model)
    except Exception as error:  # an architecture can reject the hook in any way
        _log.warning(
            "%s cannot run as a prefix tree (%s), so it runs one sequence at a time, more slowly.",
            type(model).__name__,
            error,
        )
        return False
    return True


@torch.no_grad()
def _try_tree(model: Any) -> None:
    config, device = model.config.get_text_config(), model.device
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of type {min(other)}")
    if "dynamic" in (rope := str(getattr(config, "rope_parameters", ""))) or "longrope" in rope:
        raise NotImplementedError("its positions are scaled by the length of the sequence")
    if getattr(config, "attention_types", None):
        raise NotImplementedError("it has local attention")
    expected = model(torch.tensor(_SEQUENCES, device=device), use_cache=False).logits.float()

    tree = PrefixTree()
    spans = [tree.insert(ids) for ids in _SEQUENCES]
    tree_pass = TreePass(tree, spans, BlockAttention(plan(spans, device), device))
    with taking_trees(model.base_model):
        logits = model.get_output_embeddings()(tree_pass.run(model.base_model, device))
    if not tree_pass.windows:
        raise NotImplementedError("it does not use the attention interface")
    windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if windowed and tree_pass.windows == {None}:
        raise NotImplementedError("its sliding window exists only in its mask")

    actual = torch.stack([logits[span.path.tolist()] for span in spans]).float()
    tolerance = 1e-4 if torch.finfo(logits.dtype).bits >= 32 else 5e-2
    if not (actual - expected).norm() <= tolerance * expected.norm():
        raise NotImplementedError("the tree gives other logits than its own forward")
