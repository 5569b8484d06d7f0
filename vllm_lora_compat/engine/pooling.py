"""Hooks for the layers in a pooler, which runs eagerly and has one row, or one call, for each request."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vllm_lora_compat.engine import hooks, package
from vllm_lora_compat.layers.slots import Slots


class PooledClassifier(hooks.Hooked):
    """Poolers take a list where the rows have different numbers of labels."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(x, *args, **kwargs)
        base = result[0] if isinstance(result, tuple) else result
        scores = self.lora_compat(x, base)
        layer: Any = self.lora_compat.layers[0]
        own = layer.labels[self.lora_compat.slots.of(len(x)), 0].tolist()
        labels = [count or base.shape[1] for count in own]
        if len(set(labels)) > 1:
            scores = [row[:count] for row, count in zip(scores, labels, strict=True)]
        else:
            scores = scores[:, : labels[0] if labels else base.shape[1]]
        return (scores, *result[1:]) if isinstance(result, tuple) else scores


@dataclass
class _Progress:
    """How far the pooler has come through the batch's requests."""

    slots: Slots
    group: int = 0  # where the run of requests for the current task begins
    request: int = 0  # within that run

    def for_one_request(
        self, call: package.Function, tokens: Tensor | None, *args: Any, **kwargs: Any
    ) -> Any:
        slot, self.request = self.slots.indices[self.request], self.request + 1
        with self.slots.using(slot.expand(0 if tokens is None else len(tokens))):
            return call(tokens, *args, **kwargs)


class _Following(nn.Module):
    lora_compat_progress: _Progress


class _WholePooler(_Following):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.lora_compat_progress.group = self.lora_compat_progress.request = 0
        return super().forward(*args, **kwargs)


class _TaskPooler(_Following):
    def forward(self, hidden_states: Any, pooling_metadata: Any) -> Any:
        progress = self.lora_compat_progress
        first, progress.request = progress.group, 0
        progress.group += len(pooling_metadata.prompt_lens)
        with progress.slots.using(progress.slots.indices[first:]):
            return super().forward(hidden_states, pooling_metadata)


class _TokenHead(_Following):
    def forward_chunk(self, *args: Any, **kwargs: Any) -> Any:
        return self.lora_compat_progress.for_one_request(super().forward_chunk, *args, **kwargs)  # type: ignore[misc]


class _EarlierTokenHead(_Following):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.lora_compat_progress.for_one_request(super().forward, *args, **kwargs)


def follow_requests(pooler: Any, slots: Slots) -> None:
    """Keeps `slots` on the requests that the pooler is working on."""
    if isinstance(pooler, _WholePooler) or not isinstance(pooler, nn.Module):
        return
    by_task = list(getattr(pooler, "poolers_by_task", {}).values())
    followed: list[tuple[Any, type]] = [(pooler, _WholePooler), *((each, _TaskPooler) for each in by_task)]
    for module in (module for each in by_task or [pooler] for module in each.modules()):
        if package.inherits(module, "TokenClassifierPoolerHead"):
            followed.append((module, _TokenHead if hasattr(module, "forward_chunk") else _EarlierTokenHead))
        elif package.inherits(module, "PoolerClassify") and getattr(module, "num_labels", None):
            module.num_labels = None  # so that it picks sigmoid or softmax by each row's own labels
    progress = _Progress(slots)
    for module, mixin in followed:
        hooks.mix_in(module, mixin)
        module.lora_compat_progress = progress
