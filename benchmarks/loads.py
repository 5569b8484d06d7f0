"""What the plugin's checks add to loading an adapter."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks import in_engine
from tests.support import in_engine as starting
from tests.support.adapters import CONFIG, WEIGHTS
from tests.support.machine import SMALL, STOCK, TRITON
from tests.support.models import make_tokenizer, scratch
from tests.support.offline import fresh_process

ROUNDS = 7
# These models are never run: they have no weights, and their experts take minutes in Triton's interpreter.
UNPROBED = {"VLLM_LORA_COMPAT_DISABLE": "probe"}
Shapes = dict[str, tuple[int, int]]  # outputs and inputs, by module


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: int


def measure() -> Iterator[tuple[str, str]]:
    yield from _large_adapter()
    yield from _many_tensors()


def _large_adapter() -> Iterator[tuple[str, str]]:
    hidden, inner, keys = 3584, 18944, 512  # Qwen2.5-7B's
    config = transformers.Qwen2Config(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
    )
    layer = {f"self_attn.{n}_proj": (keys if n in "kv" else hidden, hidden) for n in "qkvo"}
    layer |= {
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    adapter = _adapter("large", layer, layers=28, rank=64)
    (stock,), (plugin,) = _costs(config, "Qwen2ForCausalLM", [adapter], 64, {})
    size = (adapter / WEIGHTS).stat().st_size
    ratio = plugin.seconds / stock.seconds
    yield f"Load of {size / 1e6:.0f} MB with a cast", f"{ratio:.2f} times stock's {stock.seconds:.2f} s"
    yield "Peak memory on load", f"{plugin.peak / size:.2f} times the adapter; stock {stock.peak / size:.2f}"


def _many_tensors() -> Iterator[tuple[str, str]]:
    hidden, inner, experts = 256, 64, 128
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "num_experts": experts, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=40, num_attention_heads=4)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer = {f"mlp.experts.{e}.{name}_proj": shape for e in range(experts) for name, shape in shapes.items()}
    adapters = [_adapter(f"experts-{layers}", layer, layers, rank=8) for layers in (4, 40)]
    stock, (few, many) = _costs(config, "Qwen3MoeForCausalLM", adapters, 8, TRITON)
    yield (
        f"{80 * len(layer):,} tensors against a tenth",
        f"{many.seconds / few.seconds:.1f} times the time and {many.peak / few.peak:.1f} times the memory: "
        f"{many.seconds:.2f} s and {many.peak / 1e6:.0f} MB; "
        f"stock {stock[1].seconds:.2f} s and {stock[1].peak / 1e6:.0f} MB",
    )


def _adapter(name: str, layer: Shapes, layers: int, rank: int) -> Path:
    (path := scratch() / name).mkdir()
    tensors = {
        f"base_model.model.model.layers.{index}.{module}.lora_{factor}.weight": torch.randn(shape).bfloat16()
        / 50
        for index in range(layers)
        for module, (outputs, inputs) in layer.items()
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    save_file(tensors, path / WEIGHTS)
    targets = sorted({module.rpartition(".")[2] for module in layer})
    (path / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank, "target_modules": targets}))
    return path


def _costs(
    config: transformers.PretrainedConfig,
    architecture: str,
    adapters: list[Path],
    rank: int,
    kernels: dict[str, str],
) -> list[list[Cost]]:
    """For stock and the plugin, of each adapter."""
    config.architectures, config.vocab_size = [architecture], 512
    config.save_pretrained(model := scratch() / architecture)
    make_tokenizer().save_pretrained(model)
    options = SMALL | {"dtype": "float16", "load_format": "dummy", "max_loras": 1, "max_lora_rank": rank}
    with contextlib.ExitStack() as running:
        engines = [running.enter_context(fresh_process(side | kernels)) for side in (STOCK, UNPROBED)]
        for engine in engines:
            engine.run(in_engine.skip_weights)
            engine.run(starting.start, str(model), options)
        rounds = [
            [[e.run(in_engine.load_cost, (path.name, 1, str(path))) for path in adapters] for e in engines]
            for _ in range(ROUNDS)
        ]
    return [
        [Cost(*map(min, zip(*samples, strict=True))) for samples in zip(*by_round, strict=True)]
        for by_round in zip(*rounds, strict=True)
    ]
