"""A linear layer's weight, as [out, in] in float32, from the common quantised checkpoint formats."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring outputs sits in its word


def is_quantised(names: Collection[str]) -> bool:
    return "weight" not in names or any("scale" in name or name == "SCB" for name in names)


def dequantise(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> Tensor:
    """Raises ValueError for a format that is not known here."""
    method = str(config.get("quant_method", "")).lower()
    if method == "awq" and str(config.get("version", "gemm")).lower() == "gemm":
        return _awq(stored)
    if method == "gptq" and (form := config.get("checkpoint_format", "gptq")) in ("gptq", "gptq_v2"):
        return _gptq(stored, zero_offset=1 if form == "gptq" else 0)
    if method in ("fp8", "fbgemm_fp8", "compressed-tensors") and not config.get("transform_config"):
        if "weight_packed" in stored and config.get("format") == "pack-quantized":
            return _packed_integers(stored)
        if "weight" in stored and stored["weight"].dtype in (torch.float8_e4m3fn, torch.int8):
            return _scaled(stored["weight"], stored, config.get("weight_block_size"))
    raise ValueError(f"the quantised format {method or 'of this checkpoint'} is not one that can be read")


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Spreads each 32-bit word along the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"{bits}-bit weights cannot be read")
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return torch.flatten((words[..., None] >> shifts) & (2**bits - 1), -2)


def _awq(stored: Mapping[str, Tensor]) -> Tensor:
    values, zeros = (
        _unpack(stored[name], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
        for name in ("qweight", "qzeros")
    )
    group = torch.arange(len(values)) // (len(values) // len(zeros))
    return torch.t((values - zeros[group]) * stored["scales"].float()[group])


def _gptq(stored: Mapping[str, Tensor], zero_offset: int) -> Tensor:
    scales = stored["scales"].float()
    bits = 32 * stored["qzeros"].shape[1] // scales.shape[1]  # a checkpoint may mix widths
    values = _unpack(stored["qweight"].t(), bits).t()
    zeros = _unpack(stored["qzeros"], bits) + zero_offset
    group = (
        stored["g_idx"].long()
        if "g_idx" in stored
        else torch.arange(len(values)) // (len(values) // len(zeros))
    )
    return ((values - zeros[group]) * scales[group]).t()


def _packed_integers(stored: Mapping[str, Tensor]) -> Tensor:
    outputs, inputs = stored["weight_shape"].tolist()
    bits = 32 * stored["weight_packed"].shape[1] // inputs
    parts = dict(stored)
    zeros = stored.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        parts["weight_zero_point"] = _unpack(zeros.t(), bits).t()[:outputs] - 2 ** (bits - 1)
    return _scaled(_unpack(stored["weight_packed"], bits)[:, :inputs] - 2 ** (bits - 1), parts, None)


def _scaled(values: Tensor, stored: Mapping[str, Tensor], block: list[int] | None) -> Tensor:
    """One scale for the tensor, for each row, for each group in a row, or for each block."""
    scale = stored["weight_scale" if "weight_scale" in stored else "weight_scale_inv"]
    if not scale.is_floating_point():
        raise ValueError("scales stored as exponents cannot be read")
    scale = scale.float().reshape(len(scale) if scale.ndim else 1, -1)
    if not block and any(whole % parts for whole, parts in zip(values.shape, scale.shape, strict=True)):
        raise ValueError("the size of the quantised blocks is not known")
    height, width = block or (values.shape[0] // scale.shape[0], values.shape[1] // scale.shape[1])
    rows, columns = torch.arange(values.shape[0]) // height, torch.arange(values.shape[1]) // width
    if "weight_g_idx" in stored and int(stored["weight_g_idx"].min()) >= 0:
        columns = stored["weight_g_idx"].long()
    weight = values.float()
    if "weight_zero_point" in stored:
        weight = weight - stored["weight_zero_point"].float().reshape(scale.shape)[rows][:, columns]
    return weight * scale[rows][:, columns]
