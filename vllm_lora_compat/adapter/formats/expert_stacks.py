"""Other trainers' factors for experts, which have an axis for them.

Each becomes `experts.PROJECTION`, with A as [experts, rank, in] and B as [experts, out, rank], as Tinker
saves it. A factor that all experts share has one entry on that axis.
"""

import re
from collections.abc import Mapping
from itertools import count, takewhile

import torch
from torch import Tensor

from vllm_lora_compat.refusal import Findings

FUSED, NEMOS_FUSED = "gate_up_proj", "gate_and_up"
_NEMOS = re.compile(rf"(.*\.experts)\.lora_({NEMOS_FUSED}|down)_([AB])")
_FACTOR = re.compile(r"(.*\.experts)(?:\.(\w+))?\.lora_([AB])\.weight")


def in_one_layout(saved: Mapping[str, Tensor], findings: Findings) -> Mapping[str, Tensor]:
    """What is not understood stays as it is, to be refused by its key."""
    if not (stacks := [key for key, tensor in saved.items() if tensor.ndim == 3 and tensor.numel()]):
        return saved
    tensors = dict(saved)
    for key in stacks:
        if found := _NEMOS.fullmatch(key):  # NeMo AutoModel multiplies from the right
            name = NEMOS_FUSED if found[2] == NEMOS_FUSED else "down_proj"
            _replace(tensors, [key], {_key(f"{found[1]}.{name}", found[3]): saved[key].mT})
        elif not (found := _FACTOR.fullmatch(key)):
            continue
        elif found[2] in (None, "base_layer"):
            _name_megatrons(tensors, found[1], is_first=bool(found[2]))
        elif len(saved[key]) == 1:
            _stack_numbered(tensors, found[1], found[2], "B" if found[3] == "A" else "A")
        if found[2] == "w1":
            _skip_placeholder(tensors, f"{found[1]}.w3", findings)
    return tensors


def _key(module: str, side: str) -> str:
    return f"{module}.lora_{side}.weight"


def _replace(tensors: dict[str, Tensor], old: list[str], new: dict[str, Tensor]) -> None:
    if tensors.keys().isdisjoint(new):
        for key in old:
            del tensors[key]
        tensors.update(new)


def _name_megatrons(tensors: dict[str, Tensor], block: str, is_first: bool) -> None:
    """Megatron Bridge's stacks for vLLM have PEFT's keys, and B as [out, rank, experts]."""
    keys = [_key(block + ".base_layer" * is_first, side) for side in "AB"]
    a, b = map(tensors.get, keys)
    if a is not None and b is not None and a.ndim == b.ndim == 3 and a.shape[:2] == (b.shape[2], b.shape[1]):
        module = f"{block}.{FUSED if is_first else 'down_proj'}"
        _replace(tensors, keys, {_key(module, "A"): a, _key(module, "B"): b.permute(2, 0, 1)})


def _stack_numbered(tensors: dict[str, Tensor], block: str, projection: str, side: str) -> None:
    """Beside a shared factor, Megatron Bridge saves the other under each expert's number."""
    keys = list(takewhile(tensors.__contains__, (_key(f"{block}.{n}.{projection}", side) for n in count())))
    if len({(tensors[key].shape, tensors[key].dtype) for key in keys}) == 1:
        _replace(
            tensors, keys, {_key(f"{block}.{projection}", side): torch.stack([tensors[k] for k in keys])}
        )


def _skip_placeholder(tensors: dict[str, Tensor], module: str, findings: Findings) -> None:
    """Tinker saves an empty w3 for experts that have no gate."""
    keys = [_key(module, side) for side in "AB"]
    if all(key in tensors and not tensors[key].numel() for key in keys):
        _replace(tensors, keys, {})
        findings.note("skipped empty placeholders", module)
