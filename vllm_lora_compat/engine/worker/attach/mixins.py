"""Routes a live module's output through its slot layers.

The instance's class is swapped for a subclass. Torch's hooks would be skipped by the engine's
wrappers, and a new wrapper would miss the references that poolers keep and would rename weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn

from vllm_lora_compat.engine.compat import package, symbols
from vllm_lora_compat.engine.compat.changes import Changes, subclass
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.layers.slots import SlotLayer, Slots

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import PoolingMetadata


class Stack(nn.Module):
    """The slot layers on one module, in the order that they apply."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots = slots
        self.layers = nn.ModuleList()
        self.is_fused = False

    def add(self, layer: SlotLayer) -> None:
        self.layers.append(layer)

    def each(self) -> list[SlotLayer]:
        return cast(list[SlotLayer], list(self.layers))

    def is_idle(self) -> bool:
        """Returns whether the layers may be skipped: outside the engine's graphs, with all slots empty."""
        return self.slots.host_may_decide() and not any(
            layer.filled or layer.changes_idle_rows for layer in self.each()
        )

    def forward(self, x: Tensor, output: Tensor, rows: int | None = None) -> Tensor:
        rows = x.shape[0] if rows is None else rows
        if not torch.compiler.is_compiling() and self.is_fused:
            indices = self.slots.first(rows)
            for each in self.each():
                output = each.fused(x, output, indices)
            return output
        slots = self.slots.of(rows)
        for layer in self.layers:
            output = layer(x, output, slots)
        return output


class SkippingStack(Stack):
    """A stack that, outside the engine's graphs, skips the layers that no row of the batch uses."""

    def forward(self, x: Tensor, output: Tensor, rows: int | None = None) -> Tensor:
        if self.is_idle():
            return output
        if not self.slots.host_may_decide() or (batch := self.slots.batch(len(x))) is None:
            return super().forward(x, output)
        for layer in self.each():
            output = layer.on_batch(x, output, batch)
        return output


class NormStack(Stack):
    """The stack on a norm, with what it needs to gather the input of a sharded one."""

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots)
        # Looked up outside the forward pass, where the compiler cannot follow an import.
        self.gather = symbols.ALL_GATHER.get()
        self.rank = symbols.TENSOR_RANK.get()


class HeadStack(SkippingStack):
    """The stack on the output head.

    Its own layers apply before the model's scale and soft cap. Masks and classifiers go in `after`, which
    applies after those.
    """

    def __init__(self, slots: Slots, tokens: int, is_on_every_worker: bool) -> None:
        super().__init__(slots)
        self.after = SkippingStack(slots)
        self.tokens = tokens
        self.is_on_every_worker = is_on_every_worker  # the V0 engine gives the logits to one worker
        self.rows: list[Tensor] = []  # the hidden states, which old engines pick inside `forward`
        self.usual: tuple[int, torch.dtype] | None = None  # the width and dtype of the base's logits

    def blank_logits(self, x: Tensor) -> Tensor | None:
        """Returns uninitialised logits if a saved head is about to replace them all, and otherwise None.

        The base model's logits then need not be computed.
        """
        saved = next((layer for layer in self.each() if layer.filled and layer.may_replace_all), None)
        if not (saved and self.is_on_every_worker and self.usual and self.usual[0] == self.tokens):
            return None
        batch = self.slots.batch(len(x)) if self.slots.host_may_decide() else None
        if batch is None or not saved.replaces(self.tokens, batch):
            return None
        return x.new_empty(len(x), self.tokens, dtype=self.usual[1])


_Stack = TypeVar("_Stack", bound=Stack)


def hook(
    module: nn.Module, mixin: type, stack: _Stack, changes: Changes, name: str = "lora_compat"
) -> _Stack:
    """Puts a mixin and a stack on a module, and returns the stack, or the one that the module already had."""
    changes.mix_in(module, mixin)
    present = module._modules.get(name)
    if isinstance(present, type(stack)):
        return present
    changes.set_item(module._modules, name, stack)
    return stack


class Hooked(nn.Module):
    """The base of the mixins that keep a module's stack in `lora_compat`."""

    lora_compat: Stack


class Linear(Hooked):
    """Applies slot layers to a linear layer's output."""

    requires_unquantized_input = True  # or the layer before may hand over a quantised activation

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        result = super().forward(x, *args, **kwargs)
        if self.lora_compat.is_idle():
            return result
        output = result[0] if isinstance(result, tuple) else result
        output = self.lora_compat(x.flatten(0, -2), output.flatten(0, -2)).view(output.shape)
        return (output, *result[1:]) if isinstance(result, tuple) else output


class LinearInputs(nn.Module):
    """Applies slot layers to a linear layer's input."""

    requires_unquantized_input = True
    lora_compat_inputs: Stack

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        rows = x.flatten(0, -2)
        return super().forward(self.lora_compat_inputs(rows, rows).view(x.shape), *args, **kwargs)


class Embedding(Hooked):
    """Applies slot layers to an embedding's output."""

    lora_compat: SkippingStack

    def forward(self, ids: Tensor, *args: object, **kwargs: object) -> object:
        output = super().forward(ids, *args, **kwargs)
        if self.lora_compat.is_idle():
            return output
        return self.lora_compat(ids.flatten().long(), output.flatten(0, -2)).view(output.shape)


class Norm(Hooked):
    """Replaces a norm's output for the rows whose adapters have their own weight for it."""

    lora_compat: NormStack

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        return self.lora_compat_replace(x, super().forward(x, *args, **kwargs))

    def lora_compat_replace(self, x: Tensor, result: Tensor | tuple[Tensor, Tensor]) -> object:
        """Returns the norm's result with the slot layer applied. A residual in it is passed on."""
        if self.lora_compat.is_idle():
            return result
        layer: Any = self.lora_compat.layers[0]
        if isinstance(result, tuple):
            normalised = result[1] if layer.form.adds_residual else x
            return self.lora_compat(normalised, result[0], layer.tokens(x)), result[1]
        if x.shape[-1] == layer.weight.shape[-1]:
            return self.lora_compat(x, result, layer.tokens(x))
        # A norm over all heads, of which this worker holds some.
        gather, rank = self.lora_compat.gather, self.lora_compat.rank
        assert gather is not None and rank is not None
        whole, base = (gather(part.contiguous()) for part in (x, result))
        output = self.lora_compat(whole, base, layer.tokens(whole))
        return output.chunk(whole.shape[-1] // x.shape[-1], -1)[rank()].contiguous()


class _OtherForward(nn.Module):
    """The base of the mixins for a norm's other forward methods. They go on beside `Norm`."""

    lora_compat_replace: Function  # from `Norm`


class NativeNorm(_OtherForward):
    """Applies a norm's slot layer in `forward_native`, which Qwen3 calls directly on 0.8.5.

    Where `forward` calls that method too, replacing the output twice does no harm.
    """

    def forward_native(self, x: Tensor, *args: object, **kwargs: object) -> object:
        return self.lora_compat_replace(x, super().forward_native(x, *args, **kwargs))  # type: ignore[misc]


class FusedNorm(_OtherForward):
    """Applies a norm's slot layer in `forward_fused`, which Qwen3.5 calls on NVIDIA.

    That method also sums the workers' parts, and quantises for the next layer.
    """

    def forward_fused(self, x: Tensor, residual: Tensor | None, _linear: object, **options: object) -> object:
        _, output, residual = super().forward_fused(x, residual, None, **options)  # type: ignore[misc]
        return None, *self.lora_compat_replace(residual, (output, residual))


OTHER_NORM_FORWARDS = {"forward_native": NativeNorm, "forward_fused": FusedNorm}


class Logits(Hooked):
    """Applies the output head's slot layers in the logits processor."""

    lora_compat: HeadStack

    def _get_logits(self, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor | None:
        stack = self.lora_compat
        logits = stack.blank_logits(hidden_states) if stack.slots.updates_in_place else None
        if logits is None:
            logits = super()._get_logits(hidden_states, *args, **kwargs)  # type: ignore[misc]
        if logits is not None:  # None on a worker that does not sample
            changed = stack(hidden_states, logits[:, : stack.tokens])
            if stack.slots.updates_in_place:
                stack.usual = stack.usual or (logits.shape[1], logits.dtype)
            else:
                logits = torch.cat([changed, logits[:, stack.tokens :]], 1)
            stack.rows[:] = [hidden_states]
        return logits

    def forward(self, *args: object, **kwargs: object) -> object:
        logits = super().forward(*args, **kwargs)
        return logits if logits is None else self.lora_compat.after(self.lora_compat.rows.pop(), logits)


class _Wrapper(nn.Module):
    """Wraps a module, and passes on calls and public attributes to it."""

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

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.base_layer(*args, **kwargs)


class Rotary(_Wrapper):
    """Scales one attention layer's queries and keys, before the rotary embedding that all layers share."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__(base_layer)
        self.lora_compat = nn.ModuleDict()

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> object:  # type: ignore[override]
        if "q_norm" in self.lora_compat:
            q = self.lora_compat["q_norm"](q, q)
        if "k_norm" in self.lora_compat:
            k = self.lora_compat["k_norm"](k, k)
        return self.base_layer(positions, q, k)


def own_rotary(attention: nn.Module, changes: Changes) -> Rotary:
    """Returns an attention layer's own `Rotary`, which is put in place on the first call."""
    rotary = attention.get_submodule("rotary_emb")
    if not isinstance(rotary, Rotary):
        rotary = Rotary(rotary)
        changes.set_item(attention._modules, "rotary_emb", rotary)
    return rotary


def wrap(embedding: nn.Module) -> nn.Module:
    """Returns an embedding inside a wrapper that counts as one of the engine's LoRA layers.

    Speculative drafters share the embedding, but take it out of that kind of wrapper first.
    """
    lora_layer: type = symbols.LORA_LAYER.require()
    wrapper: nn.Module = subclass(_Wrapper, lora_layer)(embedding)
    return wrapper


# Hooks for the layers in a pooler, which runs eagerly and has one row, or one call, for each request.


class PooledClassifier(Hooked):
    """Applies a classifier's slot layer, and cuts each row to its adapter's number of labels.

    Where the rows have different numbers of labels it returns a list, which poolers accept.
    """

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        result = super().forward(x, *args, **kwargs)
        base = result[0] if isinstance(result, tuple) else result
        scores = self.lora_compat(x, base)
        layer: Any = self.lora_compat.layers[0]
        slots = self.lora_compat.slots
        batch = slots.batch(len(x))
        own = batch.slots if batch else slots.first(len(x)).tolist()  # which waits for the device
        labels = [layer.labels_by_slot.get(slot, base.shape[1]) for slot in own]
        if len(set(labels)) > 1:
            scores = [row[:count] for row, count in zip(scores, labels, strict=True)]
        else:
            # The engine's LoRA layer may wrap this one, and its kernels take only contiguous rows.
            scores = scores[:, : labels[0] if labels else base.shape[1]].contiguous()
        return (scores, *result[1:]) if isinstance(result, tuple) else scores


@dataclass
class _Progress:
    """How far the pooler has come through the batch's requests."""

    slots: Slots
    group: int = 0  # where the run of requests for the current task begins
    request: int = 0  # within that run

    def for_one_request(
        self, call: package.Function, tokens: Tensor | None, /, *args: object, **kwargs: object
    ) -> object:
        """Calls a token classifier with the next request's slot on all of its rows."""
        row, self.request = self.request, self.request + 1
        with self.slots.repeating(row, 0 if tokens is None else len(tokens)):
            return call(tokens, *args, **kwargs)


class _Following(nn.Module):
    """The base of the mixins that track a pooler's progress through the batch."""

    lora_compat: _Progress


class _WholePooler(_Following):
    """Starts the count of requests again for each batch."""

    def forward(self, *args: object, **kwargs: object) -> object:
        self.lora_compat.group = self.lora_compat.request = 0
        return super().forward(*args, **kwargs)


class _TaskPooler(_Following):
    """Makes the slots begin at the first request of this task's run."""

    def forward(self, hidden_states: object, pooling_metadata: PoolingMetadata) -> object:
        progress = self.lora_compat
        first, progress.request = progress.group, 0
        progress.group += len(pooling_metadata.prompt_lens)
        with progress.slots.starting_at(first):
            return super().forward(hidden_states, pooling_metadata)


class _TokenHead(_Following):
    """Gives each call of a token classifier's `forward_chunk` its request's slot."""

    def forward_chunk(self, *args: Tensor, **kwargs: object) -> object:
        return self.lora_compat.for_one_request(super().forward_chunk, *args, **kwargs)  # type: ignore[misc]


class _EarlierTokenHead(_Following):
    """Gives each call of a token classifier its request's slot, on releases without `forward_chunk`."""

    def forward(self, *args: Tensor, **kwargs: object) -> object:
        return self.lora_compat.for_one_request(super().forward, *args, **kwargs)


def follow_requests(pooler: object, slots: Slots, changes: Changes) -> None:
    """Keeps `slots` on the requests that the pooler is working on."""
    if isinstance(pooler, _WholePooler) or not isinstance(pooler, nn.Module):
        return
    by_task = list(symbols.POOLERS_BY_TASK.of(pooler, {}).values())
    followed: list[tuple[nn.Module, type]] = [(pooler, _WholePooler)]
    followed += [(each, _TaskPooler) for each in by_task]
    poolers = by_task or [pooler]
    for each in poolers:
        for module in each.modules():
            if symbols.TOKEN_CLASSIFIER.is_class_of(module):
                head_mixin = _TokenHead if symbols.CLASSIFY_CHUNK.name_on(module) else _EarlierTokenHead
                followed.append((module, head_mixin))
            elif symbols.CLASSIFY_ACTIVATION.is_class_of(module) and getattr(module, "num_labels", None):
                # Without a fixed number, it picks sigmoid or softmax by each row's own labels.
                changes.set(module, "num_labels", None)
    progress = _Progress(slots)
    for module, mixin in followed:
        changes.mix_in(module, mixin)
        changes.set(module, "lora_compat", progress)
