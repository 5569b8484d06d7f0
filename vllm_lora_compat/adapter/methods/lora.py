"""LoRA and its variants. Most need no translation: an `Adapter` is in their terms."""

from vllm_lora_compat.adapter import fields
from vllm_lora_compat.adapter.config import parse_config
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.formats.expert_stacks import OneLayout
from vllm_lora_compat.adapter.formats.split_projections import splits_in
from vllm_lora_compat.adapter.grouping import group_tensors
from vllm_lora_compat.adapter.keys import parse_key
from vllm_lora_compat.adapter.methods import merged
from vllm_lora_compat.adapter.methods.translation import Saved


def read(saved: Saved) -> Adapter:
    config = parse_config(saved.values, saved.findings)
    if any(saved.values.get(field) for field in fields.MERGED):
        return merged.read(saved)
    layout = OneLayout(saved.tensors(), saved.findings)
    modules = group_tensors(layout.tensors, config, saved.clean, saved.findings)
    aliases = {_module_of(saved, key): others for key, others in layout.aliases.items()}
    for module in modules:
        module.aliases = tuple(_module_of(saved, key) for key in aliases.get(module.name, ()))
    has_expert_axis = any(".experts" in m.name and m.a is not None and m.a.ndim == 3 for m in modules)
    return Adapter(config, modules, has_own_layout=has_expert_axis or any(splits_in(modules)))


def _module_of(saved: Saved, key: str) -> str:
    parsed = parse_key(saved.clean(key)[0])
    return parsed.module if parsed else key
