"""Quantised layers that the formats' own libraries wrote, where those run here."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.unit.test_planning import ATTENTION, describe
from vllm_lora_compat.plan.base_weights.checkpoint import Checkpoint, Files
from vllm_lora_compat.plan.base_weights.dequantise import dequantise

WEIGHT = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 2, 128)
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "MIXED_PRECISION"}}


def read(folder, stored, config, file="config.json"):
    name, model = f"{ATTENTION}q_proj", describe()
    save_file({f"{name}.{key}": t.contiguous() for key, t in stored.items()}, folder / "model.safetensors")
    (folder / file).write_text(
        json.dumps({"quantization_config": config} if file == "config.json" else config)
    )
    checkpoint = Checkpoint(Files(folder), model)
    assert checkpoint.is_quantised(model.targets[name])
    return checkpoint.read(model.targets[name], "weight")


def assert_restores(found, expected, weight=WEIGHT):
    assert (expected - weight).norm() < 0.2 * weight.norm()
    torch.testing.assert_close(found, expected.float(), rtol=2**-7, atol=0)  # the libraries give bfloat16


def compressed(preset, weight=WEIGHT):
    """The layer's tensors, the config, and the weight as the library restores it."""
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization import utils

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    args, layer = scheme.weights, torch.nn.Linear(*weight.shape[::-1], bias=False)
    scheme.input_activations, layer.weight.data = None, weight.clone()
    quantization.initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    height, width = args.block_structure or (1, args.group_size)
    peak = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = utils.generate_gparam(weight.min(), weight.max())
    layer.weight_scale.data = utils.calculate_qparams(-peak, peak, args, overall)[0]
    compressors.compress_module(layer)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump(mode="json")}}
    compressors.decompress_module(layer)
    return stored, config, layer.weight.data


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4", "MXFP8", "FP8_BLOCK"])
def test_compressed_tensors(preset, tmp_path):
    stored, config, expected = compressed(preset)
    assert_restores(read(tmp_path, stored, config), expected)


def test_a_last_block_that_is_cut_short_is_not_taken_for_smaller_blocks():
    weight = torch.cat([WEIGHT, 5 * WEIGHT[:64]])
    stored, config, expected = compressed("FP8_BLOCK", weight)
    assert_restores(dequantise(stored, config), expected, weight)
    stored["weight_scale"] = stored["weight_scale"][:, None, :, None]
    assert_restores(dequantise(stored, MODELOPT), expected, weight)


def test_modelopt_nvfp4_is_read_as_vllm_reads_it(tmp_path):
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

    packed = compressed("NVFP4")[0]
    values, scale, overall = (
        packed["weight_packed"],
        packed["weight_scale"],
        1 / packed["weight_global_scale"],
    )
    stored = {"weight": values, "weight_scale": scale, "weight_scale_2": overall[0]}
    expected = dequantize_to_dtype(values, scale, overall, torch.float32, swizzle=False)
    assert_restores(read(tmp_path, stored, MODELOPT, "hf_quant_config.json"), expected)
    with pytest.raises(ValueError, match="modelopt"):
        dequantise(stored | {"pre_quant_scale": torch.ones(128)}, MODELOPT)


@pytest.mark.parametrize("scale", [torch.tensor(0.02), torch.linspace(0.02, 0.1, 128)], ids=["tensor", "row"])
def test_modelopt_fp8(scale, tmp_path):
    values = (WEIGHT / scale.reshape(-1, 1)).to(torch.float8_e4m3fn)
    stored = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(3.0)}
    found = read(tmp_path, stored, {"quant_method": "modelopt"})
    assert_restores(found, values.float() * scale.reshape(-1, 1))


@pytest.mark.parametrize("kind", ["nf4", "fp4", "nested", "int8"])
def test_bitsandbytes(kind, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(128, 128, bias=False, has_fp16_weights=False)
    else:
        options = {"compress_statistics": kind == "nested", "quant_type": kind.replace("nested", "nf4")}
        layer = bnb.nn.Linear4bit(128, 128, bias=False, **options)
    layer.load_state_dict({"weight": WEIGHT})
    stored = layer.to("cpu").state_dict()
    found = read(tmp_path, stored, {"quant_method": "bitsandbytes"})
    assert_restores(found, layer(torch.eye(128)).t())
