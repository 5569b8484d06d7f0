"""LoRA and its variants. They need no translation: an `Adapter` is in their terms."""

from collections.abc import Callable, Mapping

from torch import Tensor

from vllm_lora_compat.adapter.config import parse_config
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import KeyCleaner, group_tensors
from vllm_lora_compat.refusal import Findings


def read(
    values: Mapping[str, object],
    tensors: Callable[[], Mapping[str, Tensor]],
    clean: KeyCleaner,
    findings: Findings,
) -> Adapter:
    config = parse_config(values, findings)
    return Adapter(config, group_tensors(tensors(), config, clean, findings))
