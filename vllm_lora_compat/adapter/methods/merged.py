"""Any other method, which the installed PEFT merges into the base weights when the adapter is planned."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_lora_compat.adapter import fields
from vllm_lora_compat.adapter.contents import Adapter, Unmerged
from vllm_lora_compat.adapter.grouping import group_tensors
from vllm_lora_compat.adapter.methods.translation import Saved
from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code, list_names, printable

if TYPE_CHECKING:
    from types import ModuleType

SHARED = "base_model."  # begins the keys of the tensors that belong to no one layer
# The tensors show the layers. The rest is applied by us, or would have PEFT import or open what it names.
_WITHHELD = {*fields.OF_EVERY_METHOD, *fields.NO_EFFECT, *fields.SHOWN_BY_TENSORS} - {"peft_type"}
_TARGETING = fields.SHOWN_BY_TENSORS - {"bias", "fan_in_fan_out"}


def read(saved: Saved) -> Adapter:
    name = str(saved.values.get("peft_type", "LORA")).upper()
    peft = _peft_with(name)
    defined = {field.name for field in dataclasses.fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[name])}
    is_set = {field for field, value in saved.values.items() if value}
    written_by = saved.config(saved.values).peft_version
    if (new := is_set - defined - _WITHHELD) and written_by and written_by > Version(peft.__version__):
        cause = f"it sets {list_names(sorted(new))}, which the installed PEFT {peft.__version__} lacks"
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, cause, f"Install PEFT {written_by} beside vLLM.")
    if "target_parameters" in is_set:
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, "it uses a variant on target_parameters", f"{MERGE}.")
    config, rest = saved.config(defined), saved.keyed()
    marker = "." + peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING[name].partition("_")[0] + "_"
    values = {field: saved.values[field] for field in (defined - _WITHHELD) & saved.values.keys()}
    unmerged = Unmerged(values | {"peft_type": name})
    for key in list(rest):
        module, is_own, part = key.partition(marker)
        if key.startswith(SHARED):
            unmerged.shared[key] = rest.pop(key)
        elif is_own:
            unmerged.layers.setdefault(module, {})[marker + part] = rest.pop(key)
    if not unmerged.layers:
        unmerged.values |= {field: saved.values[field] for field in defined & _TARGETING & is_set}
    is_empty = not (unmerged.layers or unmerged.shared)
    modules = group_tensors(rest, config, saved.clean, saved.findings) if rest or is_empty else []
    return Adapter(config, modules, unmerged=None if is_empty else unmerged)


def _peft_with(method: str) -> ModuleType:
    try:
        import peft
    except ImportError:
        cause = f"its method, {printable(method)}, is served by way of PEFT, which is not installed"
        remedy = "Install it beside vLLM: pip install 'vllm-lora-compat[peft]'."
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, cause, remedy) from None
    if method not in getattr(peft.mapping, "PEFT_TYPE_TO_PREFIX_MAPPING", ()):
        cause = (
            f"its peft_type is {printable(method)}, which the installed PEFT {peft.__version__} cannot merge"
        )
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, cause, "Upgrade PEFT, or correct that field.")
    return peft
