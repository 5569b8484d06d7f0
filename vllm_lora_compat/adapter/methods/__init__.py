"""What the tensors of each PEFT method mean, a file for each."""

from collections.abc import Callable, Mapping

from torch import Tensor

from vllm_lora_compat.adapter.config import values_of
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import KeyCleaner
from vllm_lora_compat.adapter.methods import (
    adalora,
    ia3,
    ln_tuning,
    loha,
    lora,
    merged,
    prompt,
    trainable_tokens,
    vera,
)
from vllm_lora_compat.adapter.methods.translation import Saved
from vllm_lora_compat.refusal import WITH_PEFT, AdapterRefused, Code, Findings

# By `peft_type`. Any other is left to `merged`.
METHODS: dict[str, Callable[[Saved], Adapter]] = {
    "LORA": lora.read,
    "ADALORA": adalora.read,
    "IA3": ia3.read,
    "LN_TUNING": ln_tuning.read,
    "LOHA": loha.read,
    "P_TUNING": prompt.read,
    "PROMPT_TUNING": prompt.read,
    "TRAINABLE_TOKENS": trainable_tokens.read,
    "VERA": vera.read,
}
# What each does that no change to a weight can.
REFUSED = {
    "ADAPTION_PROMPT": "adds a second attention to each layer",
    "CARTRIDGE": "adds trained keys and values to each layer's attention",
    "PREFIX_TUNING": "adds trained keys and values to each layer's attention",
    "CPT": "puts a prompt before the input that depends on the input's token types",
    "MULTITASK_PROMPT_TUNING": "needs a task id with each request",
    "POLY": "needs a task id with each request",
    "LILY": "chooses among its weights by the input",
    "XLORA": "chooses among its adapters by the input",
    "SHADOW": "runs a second network beside the model",
}


def read_adapter(
    raw_config: object, tensors: Callable[[], Mapping[str, Tensor]], clean: KeyCleaner, findings: Findings
) -> Adapter:
    values = values_of(raw_config)
    name = str(values.get("peft_type", "LORA")).upper()
    if reason := REFUSED.get(name):
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, f"its method, {name}, {reason}", WITH_PEFT)
    return METHODS.get(name, merged.read)(Saved(values, tensors, clean, findings))
