"""What the methods share: their config as LoRA's, and their tensors sorted by module."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from vllm_lora_compat.adapter import fields, unknown_fields
from vllm_lora_compat.adapter.config import AdapterConfig, parse_config
from vllm_lora_compat.adapter.contents import Adapter, SavedModule
from vllm_lora_compat.adapter.grouping import FROM_TRAINER, KeyCleaner, cleaned, group_tensors
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, Repair

Parts = dict[str, Tensor]


@dataclass(frozen=True)
class Saved:
    """What a method is given."""

    values: Mapping[str, object]
    # Called only once the config has passed, so that a refusal does not wait for a large file.
    tensors: Callable[[], Mapping[str, Tensor]]
    clean: KeyCleaner
    findings: Findings

    def config(self, own_fields: Collection[str], **as_lora: object) -> AdapterConfig:
        """`own_fields` are those that the method has, beside the ones that all have."""
        method, values = str(self.values.get("peft_type", "LORA")).upper(), self.values
        common = {field: values[field] for field in fields.OF_EVERY_METHOD & values.keys()}
        config = parse_config({"r": 1, "lora_alpha": 1, **common, **as_lora}, self.findings)
        for field in sorted(values.keys() - fields.KNOWN - set(own_fields)):
            if values[field]:
                unknown_fields.check(field, values, config.peft_version, self.findings)
        return replace(config, method=method, is_scaled=True)

    def keyed(self) -> Parts:
        return cleaned(self.tensors(), self.clean, self.findings)

    def take(self, tensors: Parts, *parts: str) -> dict[str, list[Tensor]]:
        """Removes the method's own tensors, and gives each module's in that order."""
        suffix = re.compile(rf"\.({'|'.join(parts)})(\.default)?$")
        found: dict[str, Parts] = {}
        for key in list(tensors):
            if own := suffix.search(key):
                found.setdefault(key[: own.start()], {})[own[1]] = tensors.pop(key)
                if own[2]:
                    self.findings.repair(Repair.ADAPTER_NAME)
        damage = Findings()
        for module, held in found.items():
            if missing := [part for part in parts if part not in held]:
                cause = f"{' and '.join(missing)} is missing"
                damage.fault(module, AdapterRefused(Code.MISSING_TENSOR, cause, FROM_TRAINER))
        if refused := damage.refusal():
            raise refused
        return {module: [held[part] for part in parts] for module, held in found.items()}

    def adapter(self, config: AdapterConfig, rest: Parts, changes: Mapping[str, Parts]) -> Adapter:
        """`rest` is what any method may save, such as a head. `changes` has fields of `SavedModule`."""
        grouped = group_tensors(rest, config, self.clean, self.findings) if rest or not changes else []
        return Adapter(config, with_changes(grouped, changes))


def with_changes(modules: list[SavedModule], changes: Mapping[str, Parts]) -> list[SavedModule]:
    by_name = {module.name: module for module in modules}
    for name, parts in changes.items():
        vars(by_name.setdefault(name, SavedModule(name))).update(parts)
    return list(by_name.values())


def check_shapes(module: str, tensors: list[Tensor], *shapes: str) -> None:
    """Each shape has a letter for each axis. Equal letters are equal sizes, and `1` is one."""
    sizes = {"1": 1}
    for tensor, shape in zip(tensors, shapes, strict=True):
        axes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(sizes.setdefault(axis, size) != size for axis, size in axes):
            damage, found = Findings(), ", ".join(str(list(each.shape)) for each in tensors)
            cause = f"tensors of shapes {found} are not this method's for a linear layer"
            damage.fault(module, AdapterRefused(Code.WRONG_SHAPE, cause, FROM_TRAINER))
            raise damage.refusal() or AssertionError
