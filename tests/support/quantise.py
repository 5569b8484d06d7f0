"""Quantised checkpoints in each format, each with a twin that holds the dequantised weights."""

import functools
import json
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import scratch

GROUP = 32


def _words(values):
    """Eight 4-bit values to a 32-bit word along the last axis, the first in the lowest bits."""
    return (values.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _round_to_four_bits(weight, is_symmetric):
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = (torch.maximum(-low, high) / 7 if is_symmetric else (high - low) / 15).half().float()
    zero = torch.full_like(scale, 8) if is_symmetric else (-low / scale).round().clamp(0, 15)
    values = (groups / scale + zero).round().clamp(0, 15)
    return values.flatten(1), scale[..., 0], zero[..., 0], ((values - zero) * scale).flatten(1)


def _gptq(weight):
    values, scale, zero, restored = _round_to_four_bits(weight, is_symmetric=True)
    stored = {"qweight": _words(values).t(), "scales": scale.t().half(), "qzeros": _words(zero.t() - 1)}
    return stored | {"g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // GROUP}, restored


def _awq(weight):
    values, scale, zero, restored = _round_to_four_bits(weight, is_symmetric=False)
    values, zero = (
        t.t().unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for t in (values, zero)
    )
    return {"qweight": _words(values), "scales": scale.t().half(), "qzeros": _words(zero)}, restored


def _compressed_tensors(weight):
    values, scale, _, restored = _round_to_four_bits(weight, is_symmetric=True)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _words(values), "weight_scale": scale.half(), "weight_shape": shape}, restored


def _fp8(weight):
    blocks = weight.unflatten(0, (-1, GROUP)).unflatten(2, (-1, GROUP))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scale).to(torch.float8_e4m3fn)
    stored = {"weight": values.reshape(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}
    return stored, (values.float() * scale).reshape(weight.shape)


def _nf4(weight):
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
    stored = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    return stored | {"weight": packed}, functional.dequantize_4bit(packed, state)


_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
FORMATS = {
    "gptq": (_gptq, {"bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}),
    "awq": (_awq, {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
    "compressed-tensors": (
        _compressed_tensors,
        {
            "format": "pack-quantized",
            "ignore": ["lm_head"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        },
    ),
    "fp8": (_fp8, {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}),
    "bitsandbytes": (_nf4, _NF4),
}


@functools.cache  # writing it again would change the weights under a loaded oracle, which maps the file
def quantised(base, method):
    """The quantised model, and its dequantised twin."""
    quantise, config = FORMATS[method]
    packed, restored = {}, {}
    for key, tensor in load_file(base.path / "model.safetensors").items():
        if key.endswith("_proj.weight"):
            stored, restored[key] = quantise(tensor)
            packed |= {key.removesuffix("weight") + name: value for name, value in stored.items()}
        else:
            packed[key] = restored[key] = tensor
    models = []
    for name, tensors in ((method, packed), (f"{method}-restored", restored)):
        path = shutil.copytree(base.path, scratch() / f"{base.path.name}-{name}")
        save_file(
            {key: value.contiguous() for key, value in tensors.items()},
            path / "model.safetensors",
            {"format": "pt"},
        )
        models.append(replace(base, path=path))
    settings = json.loads((base.path / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": method, **config}
    (models[0].path / "config.json").write_text(json.dumps(settings))
    return models
