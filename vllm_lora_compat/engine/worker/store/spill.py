"""Keeps an evicted version on disk, in the form that it is served in."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.worker.store.loaded import Loaded, part_of, set_part
from vllm_lora_compat.engine.worker.store.tensor_file import TensorFile
from vllm_lora_compat.refusal import printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel

_Value = TypeVar("_Value")


class Spill:
    """`lora` can be served at any time. Its tensors are in memory at first, and then mapped from the file."""

    def __init__(self, lora: LoRAModel) -> None:
        self.lora, self.has_failed = lora, False

    def in_memory(self) -> LoRAModel:
        loaded = _part(self.lora)
        return _copy(self.lora, lambda tensor: tensor.pin_memory() if loaded.is_pinned else tensor.clone())

    def write(self) -> None:
        originals: list[Tensor] = []
        mapped: list[Tensor] = []

        def placeholder(tensor: Tensor) -> Tensor:
            originals.append(tensor)
            mapped.append(torch.empty(0))
            return mapped[-1]

        try:
            lora = _copy(self.lora, placeholder)
            for tensor, saved in zip(mapped, TensorFile(originals).tensors(), strict=True):
                tensor.data = saved
            self.lora = lora
        except (OSError, RuntimeError) as error:
            self.has_failed = True
            logger.warning("An evicted adapter will have to be loaded again: %s", printable(error))


def _part(lora: LoRAModel) -> Loaded:
    loaded = part_of(lora)
    assert loaded is not None
    return loaded


def _copy(lora: LoRAModel, convert: Callable[[Tensor], Tensor]) -> LoRAModel:
    converted: dict[int, Tensor] = {}  # experts may share a factor

    def each_tensor(value: _Value) -> _Value:
        if isinstance(value, Tensor):
            if id(value) not in converted:
                converted[id(value)] = convert(value)
            return cast("_Value", converted[id(value)])
        return type(value)(map(each_tensor, value)) if isinstance(value, list | tuple) else value

    new, loaded = copy.copy(lora), _part(lora)
    new.loras = {name: copy.copy(weights) for name, weights in lora.loras.items()}
    for weights in new.loras.values():
        vars(weights).update({name: each_tensor(value) for name, value in vars(weights).items()})
    set_part(new, replace(loaded, writes=[(layer, each_tensor(values)) for layer, values in loaded.writes]))
    return new
