"""LoRA and its variants. Most need no translation: an `Adapter` is in their terms."""

from vllm_lora_compat.adapter import fields
from vllm_lora_compat.adapter.config import parse_config
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import group_tensors
from vllm_lora_compat.adapter.methods import merged
from vllm_lora_compat.adapter.methods.translation import Saved


def read(saved: Saved) -> Adapter:
    config = parse_config(saved.values, saved.findings)
    if any(saved.values.get(field) for field in fields.MERGED):
        return merged.read(saved)
    return Adapter(config, group_tensors(saved.tensors(), config, saved.clean, saved.findings))
