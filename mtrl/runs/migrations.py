"""How the configs that earlier releases stored are read today."""

from typing import Any

_IN_EVERY_STORED_CONFIG = {"env", "corpus", "models", "prefix_tree", "max_observation_tokens"}


def migrated_config(keys: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 knew no other tool format than tags, and only the first prompts.

    That holds for what mtrl stored, which names every setting. A person's file means today's.
    """
    keys = dict(keys)
    if version == 1 and keys.keys() >= _IN_EVERY_STORED_CONFIG:
        keys.setdefault("tool_format", "tags")
        if isinstance(options := keys.get("options") or {}, dict):
            keys["options"] = {"prompt_version": 1, **options}
    if version <= 2:
        keys.pop("unbiased_branching", None)  # every tree is unbiased now
    return keys
