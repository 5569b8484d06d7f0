"""Copies what a loaded adapter keeps, so that nothing still points into its files."""

import torch
from torch import Tensor

from vllm_lora_compat.adapter.changes import Factors
from vllm_lora_compat.adapter.saved import is_finite
from vllm_lora_compat.refusal import AdapterRefused, Code


def owned(tensor: Tensor, dtype: torch.dtype, is_ours: bool = False) -> Tensor:
    """`is_ours` spares the copy of a tensor that was just computed."""
    result = tensor.to(dtype, copy=not is_ours, memory_format=torch.contiguous_format)
    if dtype == torch.float16 and result.numel() and not is_finite(result):
        raise AdapterRefused(
            Code.NOT_FINITE, "has values too large for float16", "Serve with --dtype bfloat16."
        )
    return result


def owned_factors(factors: Factors, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With the scale folded into B, which is the one form that every release treats alike."""
    return owned(factors.a, dtype), owned(factors.scaled_b(), dtype, is_ours=True)
