"""Models and adapters of real sizes, with random values and without building the model."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.adapters import CONFIG, LINEAR, WEIGHTS, Adapter
from tests.support.models import Base, scratch

RANK = 16
_LLAMA = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "8B": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": _LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
# Qwen3-30B-A3B, with a quarter of its layers and vocabulary.
_EXPERTS = {"hidden_size": 2048, "num_hidden_layers": 12, "head_dim": 128, "vocab_size": 40_960}
TOKEN_IDS = range(1000, 40_000)


def config_alone(shape: str) -> Base:
    """For `load_format="dummy"`."""
    family, fields = ("Llama", SHAPES[shape]) if shape in SHAPES else ("Qwen3Moe", _EXPERTS)
    base = Base(scratch() / shape, f"{family}ForCausalLM")
    config = getattr(transformers, f"{family}Config")(architectures=[base.model_class], **fields)
    config.save_pretrained(base.path)
    return base


def random_adapter(
    base: Base,
    number: int,
    is_dora: bool = False,
    saves: tuple[str, ...] = (),
    rank: int = RANK,
    targets: list[str] = LINEAR,
) -> Adapter:
    """`saves` is for `modules_to_save`."""
    with torch.device("meta"):
        model = getattr(transformers, base.model_class)(transformers.AutoConfig.from_pretrained(base.path))
    shapes: dict[str, tuple[int, ...]] = {}
    for name, module in model.named_modules():
        if (leaf := name.rpartition(".")[2]) in targets:
            shapes[f"{name}.lora_A.weight"] = (rank, module.in_features)
            shapes[f"{name}.lora_B.weight"] = (module.out_features, rank)
            shapes |= {f"{name}.lora_magnitude_vector": (module.out_features,)} if is_dora else {}
        elif leaf in saves:
            shapes[f"{name}.weight"] = module.weight.shape
    path = scratch() / f"{base.path.name}-adapter-{number}"
    path.mkdir()
    tensors = {
        f"base_model.model.{name}": _noise(shape, ".lora_A." in name or ".lora_B." in name)
        for name, shape in shapes.items()
    }
    save_file(tensors, path / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (path / CONFIG).write_text(json.dumps(config | {"use_dora": is_dora, "modules_to_save": saves or None}))
    return Adapter(base, path, number, path)


def _noise(shape: tuple[int, ...], is_factor: bool) -> torch.Tensor:
    """A table repeats a block, since drawing all of it takes longer than the benchmark."""
    lowest = -0.005 if is_factor else 0.01  # factors of one sign would send every token to the same experts
    block = (lowest + 0.01 * torch.rand(min(shape[0], 1024), *shape[1:])).bfloat16()
    return block[torch.arange(shape[0]) % len(block)]
