"""CPU time to derive what DoRA and PiSSA need of one layer of an 8B model, beside 0.1.0's way."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from benchmarks.steps import BASE
from vllm_lora_compat.plan.base_weights import algebra

RANK = 16
LAYER = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14_336, 4096),
    "mlp.up_proj": (14_336, 4096),
    "mlp.down_proj": (4096, 14_336),
}
Weights = Iterator[tuple[torch.Tensor, int]]  # each with how often the layer has it


def measure() -> Iterator[tuple[str, str]]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield "DoRA, one layer of 8B", _compare(algebra.merged_row_norms, _merged_norms, _noise(), _factors, 5)
    for name, weights in {"noise": _noise(), "a trained spectrum": _trained()}.items():
        result = _compare(algebra.principal_part, _full_svd, weights, lambda _shape: (RANK,), runs=1)
        yield f"PiSSA, one layer of 8B, {name}", result


def _noise() -> Weights:
    """It has the flattest spectrum, on which an iteration takes longest."""
    for shape, count in Counter(LAYER.values()).items():
        yield 0.02 * torch.randn(shape), count


def _trained() -> Weights:
    """Random directions, with the singular values of a small model's middle layer stretched over them."""
    small = load_file(hf_hub_download(str(BASE.path), "model.safetensors"))
    for name, shape in LAYER.items():
        values = torch.linalg.svdvals(small[f"model.layers.15.{name}.weight"].float())
        values = torch.nn.functional.interpolate(
            values[None, None], min(shape), mode="linear", align_corners=True
        )
        left, right = (torch.linalg.qr(torch.randn(side, min(shape)))[0] for side in shape)
        yield (left * values[0]) @ right.t(), 1


def _compare(cheap: Callable, plain: Callable, weights: Weights, arguments_for: Callable, runs: int) -> str:
    """The cheap form takes the live weight, and the plain one reads the checkpoint, from the page cache."""
    own = theirs = worst = 0.0
    for exact, count in weights:
        weight, arguments = exact.bfloat16(), arguments_for(exact.shape)
        with tempfile.TemporaryDirectory() as folder:
            save_file({"weight": weight}, path := Path(folder, "model.safetensors"))
            found, seconds = _timed(cheap, (weight, *arguments), runs)
            expected, plain_seconds = _timed(plain, (path, *arguments), runs)
        own, theirs = own + count * seconds, theirs + count * plain_seconds
        worst = max(worst, float((found - expected).norm() / expected.norm()))
    return f"{own:.2f} s against {theirs:.2f} s, or 1/{theirs / own:.1f}; they differ by {worst:.0e}"


def _timed(form: Callable, arguments: tuple, runs: int) -> tuple[torch.Tensor, float]:
    times = []
    for _ in range(runs):
        started = time.process_time()
        result = form(*arguments)
        times.append(time.process_time() - started)
    return result if isinstance(result, torch.Tensor) else result[1] @ result[0], min(times)


def _factors(shape: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    return 0.02 * torch.randn(RANK, shape[1]), 0.02 * torch.randn(shape[0], RANK)


def _merged_norms(path: Path, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    chunks = zip(load_file(path)["weight"].split(4096), b.split(4096), strict=True)
    return torch.cat([torch.addmm(rows.float(), part, a).norm(dim=1) for rows, part in chunks])


def _full_svd(path: Path, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    left, values, right = torch.linalg.svd(load_file(path)["weight"].float(), full_matrices=False)
    return right[:rank], left[:, :rank] * values[:rank]
