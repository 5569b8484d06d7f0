"""Steps around the engine's own LoRA head while prompt tokens are scored.

That layer expects one row for each request. Given more, it fails or reads another request's slot.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from vllm_lora_compat.engine import hooks, package


class _Avoidable(nn.Module):
    base_layer: Any
    lora_compat_is_avoided = False

    def _get_logits(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.base_layer if self.lora_compat_is_avoided else super()
        return owner._get_logits(*args, **kwargs)


def prepare(manager: Any) -> list[Any]:
    """Call it before our own head layers go on, so that they still run."""
    heads = [
        layer for layer in manager.modules.values() if package.inherits(layer, "LogitsProcessorWithLoRA")
    ]
    for head in heads:
        hooks.mix_in(head, _Avoidable)
    return heads


@contextmanager
def avoided(heads: list[Any]) -> Iterator[None]:
    for head in heads:
        head.lora_compat_is_avoided = True
    try:
        yield
    finally:
        for head in heads:
            head.lora_compat_is_avoided = False
