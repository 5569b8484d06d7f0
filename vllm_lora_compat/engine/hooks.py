"""Routes a live module's output through its slot layers.

The instance's class is swapped for a subclass. Torch's hooks would be skipped by the engine's
wrappers, and a new wrapper would miss the references that poolers keep and would rename weights.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from vllm_lora_compat.engine import package
from vllm_lora_compat.layers.slots import SlotLayer, Slots


class Stack(nn.Module):
    """The slot layers on one module, in the order that they apply."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots = slots
        self.layers = nn.ModuleList()

    def add(self, layer: SlotLayer) -> None:
        self.layers.append(layer)

    def forward(self, x: Tensor, output: Tensor, rows: int | None = None) -> Tensor:
        slots = self.slots.of(x.shape[0] if rows is None else rows)
        for layer in self.layers:
            output = layer(x, output, slots)
        return output


def hook(module: Any, mixin: type, slots: Slots, name: str = "lora_compat") -> Stack:
    """The module's stack of that name, made on first use."""
    mix_in(module, mixin)
    if name not in module._modules:
        module.add_module(name, Stack(slots))
    stack: Stack = module._modules[name]
    return stack


def mix_in(module: Any, mixin: type) -> None:
    cls: type = type(module)
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, cls)


@functools.cache
def _subclass(mixin: type, cls: type) -> type:
    # The engine tells some of its layers apart by class name.
    return type(cls.__name__, (mixin, cls), {"__module__": __name__})


class Hooked(nn.Module):
    lora_compat: Stack


class Linear(Hooked):
    requires_unquantized_input = True  # or the layer before may hand over a quantised activation

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(x, *args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        output = self.lora_compat(x.flatten(0, -2), output.flatten(0, -2)).view(output.shape)
        return (output, *result[1:]) if isinstance(result, tuple) else output


class Embedding(Hooked):
    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(ids, *args, **kwargs)
        return self.lora_compat(ids.flatten().long(), output.flatten(0, -2)).view(output.shape)


class Norm(Hooked):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.lora_compat_replace(x, super().forward(x, *args, **kwargs))

    def lora_compat_replace(self, x: Tensor, result: Any) -> Any:
        layer: Any = self.lora_compat.layers[0]
        if isinstance(result, tuple):
            normalised = result[1] if layer.form.adds_residual else x
            return self.lora_compat(normalised, result[0], layer.tokens(x)), result[1]
        if x.shape[-1] == layer.weight.shape[-1]:
            return self.lora_compat(x, result, layer.tokens(x))
        # A norm over all heads, of which this worker holds some.
        whole, base = (_engine.gather(part.contiguous()) for part in (x, result))
        output = self.lora_compat(whole, base, layer.tokens(whole))
        return output.chunk(whole.shape[-1] // x.shape[-1], -1)[_engine.rank()].contiguous()


class NativeNorm(Norm):
    """For a model that goes past `forward`, as Qwen3 does on 0.8.5. Replacing twice does no harm."""

    def forward_native(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.lora_compat_replace(x, super().forward_native(x, *args, **kwargs))  # type: ignore[misc]


class Logits(Hooked):
    """Changes to the head come before the model's scale and soft cap; masks and classifiers after."""

    lora_compat_after: Stack
    lora_compat_tokens: int
    lora_compat_rows: list[Tensor]

    def _get_logits(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        logits = super()._get_logits(hidden_states, *args, **kwargs)  # type: ignore[misc]
        if logits is not None:  # None on a worker that does not sample
            changed = self.lora_compat(hidden_states, logits[:, : self.lora_compat_tokens])
            if not self.lora_compat.slots.updates_in_place:
                logits = torch.cat([changed, logits[:, self.lora_compat_tokens :]], 1)
            self.lora_compat_rows[:] = [hidden_states]  # old engines pick these rows inside `forward`
        return logits

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        logits = super().forward(*args, **kwargs)
        return logits if logits is None else self.lora_compat_after(self.lora_compat_rows.pop(), logits)


class _Distributed:
    """Looked up outside the forward pass, where the compiler cannot follow an import."""

    def load(self) -> None:
        self.gather = package.find(".distributed:tensor_model_parallel_all_gather")
        self.rank = package.find(".distributed:get_tensor_model_parallel_rank")


_engine = _Distributed()


def hook_norm(module: Any, slots: Slots, is_native: bool = False) -> Stack:
    _engine.load()
    return hook(module, NativeNorm if is_native else Norm, slots)


def hook_logits(processor: Any, slots: Slots, tokens: int) -> tuple[Stack, Stack]:
    processor.lora_compat_tokens, processor.lora_compat_rows = tokens, []
    return hook(processor, Logits, slots), hook(processor, Logits, slots, "lora_compat_after")


class _Wrapper(nn.Module):
    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_layer(*args, **kwargs)


def wrap(embedding: nn.Module) -> Any:
    """Speculative drafters share the embedding, but take it out of the engine's kind of wrapper first."""
    return _subclass(_Wrapper, package.find(".lora.layers:BaseLayerWithLoRA"))(embedding)
