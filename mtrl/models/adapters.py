"""PEFT adapters that a model starts from."""

from dataclasses import dataclass
from typing import Any, Self

from peft import LoraConfig, PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict
from transformers.utils import find_adapter_config_file

from mtrl.errors import UsageError
from mtrl.models.loading import loading

_OF_A_PLAIN_LORA = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "fan_in_fan_out", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "task_type", "inference_mode", "auto_mapping", "peft_version"),
}
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian")  # PiSSA and its like change the frozen weights


@dataclass(frozen=True)
class Adapter:
    source: str
    config: Any

    @classmethod
    def at(cls, source: str) -> Self | None:
        """None if that folder or hub name holds a whole model."""
        with loading(source):
            if not find_adapter_config_file(source):
                return None
            config = PeftConfig.from_pretrained(source)
        if config.is_prompt_learning or not config.base_model_name_or_path or config.revision:
            raise UsageError(
                f"the adapter {source} must change weights, and name its base model with no "
                "revision; otherwise merge it with PEFT first"
            )
        return cls(source, config)

    @property
    def base(self) -> str:
        return str(self.config.base_model_name_or_path)

    @property
    def is_a_plain_lora(self) -> bool:
        """Only such an adapter is trained further. Any other is merged into its base."""
        own, usual = self.config.to_dict(), LoraConfig().to_dict()
        is_usual = all(own.get(key) == usual[key] for key in usual.keys() - _OF_A_PLAIN_LORA)
        if not (is_usual and own["init_lora_weights"] in _LEAVE_THE_BASE_ALONE):
            return False
        names = self._weights()
        return all((".lora_A." in n or ".lora_B." in n) and "lm_head" not in n for n in names)

    def load_into(self, wrapper: Any) -> None:
        """peft would leave whatever does not fit at its starting value."""
        with loading(self.source):
            try:
                found = set_peft_model_state_dict(wrapper, self._weights())
            except RuntimeError as error:
                raise ValueError(" ".join(str(error).split())[:300]) from error
        learned = {name for name, weights in wrapper.named_parameters() if "lora_" in name}
        if wrong := [*found.unexpected_keys, *sorted(learned & set(found.missing_keys))]:
            raise UsageError(f"the adapter {self.source} does not fit {self.base}: see {wrong[0]}")

    def merged_into(self, model: Any) -> Any:
        with loading(self.source):
            wrapper = PeftModel(model, self.config)
        self.load_into(wrapper)
        return wrapper.merge_and_unload().requires_grad_()

    def _weights(self) -> Any:
        with loading(self.source):
            return load_peft_weights(self.source, device="cpu")
