"""CPU time to derive what DoRA and PiSSA need of one layer of an 8B model, beside 0.1.0's way."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vllm_lora_compat.plan import algebra

RANK = 16
LAYER = {(4096, 4096): 2, (1024, 4096): 2, (14_336, 4096): 2, (4096, 14_336): 1}  # how many of each


def measure() -> Iterator[tuple[str, str]]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield "DoRA, one layer of 8B", _compare(algebra.merged_row_norms, _merged_norms, _factors, runs=5)
    yield (
        "PiSSA, one layer of 8B",
        _compare(algebra.principal_part, _full_svd, lambda _shape: (RANK,), runs=1),
    )


def _compare(cheap: Callable, plain: Callable, arguments_for: Callable, runs: int) -> str:
    """The cheap form takes the live weight, and the plain one reads the checkpoint, from the page cache."""
    own = theirs = worst = 0.0
    for shape, count in LAYER.items():
        # Noise has the flattest spectrum, on which an iteration takes longest.
        weight, arguments = (0.02 * torch.randn(shape)).bfloat16(), arguments_for(shape)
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
