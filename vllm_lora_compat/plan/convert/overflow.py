"""Refuses values that are finite in the file, but not once they are scaled and cast for the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_lora_compat.adapter.changes import (
    Change,
    InputScale,
    LowRank,
    ReplacedRows,
    ReplacedWeight,
    ScaleShift,
)
from vllm_lora_compat.refusal import AdapterRefused, Code


def check(change: Change, dtype: torch.dtype, embedding_scale: float = 1.0) -> None:
    """`embedding_scale` is what the model multiplies the rows of this table by."""
    for tensor, factor in _stored(change, embedding_scale):
        if tensor is not None and not (value := largest(tensor, factor)) <= torch.finfo(dtype).max:
            name = str(dtype).removeprefix("torch.")
            fits_wider = value <= torch.finfo(torch.bfloat16).max
            remedy = "Serve with --dtype bfloat16." if fits_wider else "Use an earlier checkpoint."
            raise AdapterRefused(Code.NOT_FINITE, f"has values too large for {name}", remedy)


def largest(tensor: Tensor, factor: float) -> float:
    """The largest magnitude in the tensor once it is multiplied by the factor. NaN if it holds a NaN."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor if tensor.element_size() > 1 else tensor.float())
    return max(-float(low), float(high)) * abs(factor)


def _stored(change: Change, embedding_scale: float) -> Iterator[tuple[Tensor | None, float]]:
    """Each tensor, with the largest factor that it is multiplied by on its way."""
    embedding_scale = max(abs(embedding_scale), 1.0)
    match change:
        case LowRank():
            for factors in change.slices:
                yield from ((factors.a, 1.0), (factors.b, factors.scale * embedding_scale))
        case ScaleShift():
            yield from ((change.scale, 1.0), (change.shift, 1.0))
        case InputScale():
            yield change.scale, 1.0
        case ReplacedRows():
            yield from ((change.rows, embedding_scale), (change.bias, 1.0))
        case ReplacedWeight():
            yield from ((change.weight, 1.0), (change.bias, 1.0))
