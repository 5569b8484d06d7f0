"""CPU time to derive what DoRA and PiSSA need of one layer of an 8B model, beside the plain forms."""

import time
from collections.abc import Callable, Iterator

import torch

from vllm_lora_compat.plan import algebra

RANK = 16
LAYER = {(4096, 4096): 2, (1024, 4096): 2, (14_336, 4096): 2, (4096, 14_336): 1}  # how many of each


def measure() -> Iterator[tuple[str, str]]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    seconds, worst = {"DoRA": torch.zeros(2), "PiSSA": torch.zeros(2)}, {"DoRA": 0.0, "PiSSA": 0.0}
    for shape, count in LAYER.items():
        # Noise has the flattest spectrum, on which an iteration takes longest.
        weight = (0.02 * torch.randn(shape)).bfloat16()
        factors = 0.02 * torch.randn(RANK, shape[1]), 0.02 * torch.randn(shape[0], RANK)
        for name, forms, arguments, runs in (
            ("DoRA", (algebra.merged_row_norms, _merged_norms), (weight, *factors), 3),
            ("PiSSA", (algebra.principal_part, _full_svd), (weight, RANK), 1),
        ):
            (ours, own), (plain, theirs) = (_timed(form, arguments, runs) for form in forms)
            seconds[name] += count * torch.tensor([own, theirs])
            if name == "PiSSA":
                ours, plain = ours[1] @ ours[0], plain[1] @ plain[0]
            worst[name] = max(worst[name], float((ours - plain).norm() / plain.norm()))
    for name, (own, theirs) in seconds.items():
        result = (
            f"{own:.2f} s against {theirs:.2f} s, or 1/{theirs / own:.1f}; they differ by {worst[name]:.0e}"
        )
        yield f"{name}, one layer of 8B", result


def _timed(form: Callable, arguments: tuple, runs: int) -> tuple[torch.Tensor, float]:
    times = []
    for _ in range(runs):
        started = time.process_time()
        result = form(*arguments)
        times.append(time.process_time() - started)
    return result, min(times)


def _merged_norms(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    chunks = zip(weight.split(4096), b.split(4096), strict=True)
    return torch.cat([torch.addmm(rows.float(), part, a).norm(dim=1) for rows, part in chunks])


def _full_svd(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    left, values, right = torch.linalg.svd(weight.float(), full_matrices=False)
    return right[:rank], left[:, :rank] * values[:rank]
