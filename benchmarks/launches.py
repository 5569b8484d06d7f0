"""The host's time for LoRA on one linear layer, with vLLM's kernels and with the plugin's. It needs no GPU.

Outside graphs, that time is what limits a step. Triton compiles for an H100 and does all its work on the
host, but the launch itself is stubbed out.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import accumulate
from unittest import mock

from tests.support import machine

SLOTS, RANK, ROWS = 8, 16, (1, 64, 2048)
LAYERS = {"qkv_proj": (4096, (4096, 1024, 1024)), "down_proj": (14_336, (4096,))}  # inputs and slices


def measure() -> Iterator[tuple[str, str]]:
    line = [sys.executable, "-m", "benchmarks.launches"]
    for row in subprocess.check_output(line, env=machine.environment(), text=True).splitlines():
        if "\t" in row:
            name, result = row.split("\t")
            yield name, result


def _stub_launches() -> list[None]:
    """Returns a list that gains an entry at each launch."""
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.compiler import CompiledKernel

    from tests.support import chips

    def load(kernel: CompiledKernel) -> None:
        kernel.module, kernel._run = True, lambda *_: launched.append(None)

    launched: list[None] = []
    driver = chips.pretend(90)
    CompiledKernel._init_handles = load
    # vLLM would take Triton to be unusable, and replace it.
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: bool(driver))
    return launched


def _microseconds(calls: list[Callable[[], None]]) -> list[float]:
    """The calls take turns. Each figure is the median of 30 rounds of 100."""
    rounds = []
    for _ in range(30):
        rounds.append([])
        for call in calls:
            started = time.perf_counter()
            for _ in range(100):
                call()
            rounds[-1].append((time.perf_counter() - started) * 1e4)
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def _compare(name: str, rows: int, launched: list[None]) -> str:
    import torch
    from vllm.config import LoRAConfig
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

    from vllm_lora_compat.layers.launches import LayerShape
    from vllm_lora_compat.layers.linear_kernels import LinearKernels

    (inputs, widths), dtype, device = LAYERS[name], torch.bfloat16, torch.device("cpu")
    *starts, outputs = accumulate(widths, initial=0)
    engines = PunicaWrapperGPU(
        max(ROWS), 256, device, lora_config=LoRAConfig(max_loras=SLOTS, max_lora_rank=RANK)
    )
    ids = list(range(1, SLOTS + 1))
    engines.update_metadata(LoRAMapping([ids[row % SLOTS] for row in range(rows)], ids), ids, SLOTS + 1, 1000)
    shape = LayerShape(SLOTS, RANK, inputs, outputs, tuple(starts), widths, max(ROWS), False, dtype, device)
    ours = LinearKernels(shape, engines._token_lora_indices, engines.token_mapping_meta.no_lora_flag_cpu)
    a, b = (tuple(each[:, None] for each in side) for side in zip(*ours.factors(), strict=True))
    x, y = (torch.zeros(rows, width, dtype=dtype) for width in (inputs, outputs))
    calls = [lambda: engines.add_lora_linear(y, x, a, b, 1.0, widths), lambda: ours.finish(ours.start(x), y)]
    counts = []
    # Stock clears a buffer first, which is a launch on a GPU and would be real work here.
    with torch.inference_mode(), mock.patch.object(torch.Tensor, "zero_", lambda _: launched.append(None)):
        for call in calls:
            launched.clear()
            call()
            counts.append(len(launched))
        stock, plugin = _microseconds(calls)
    return (
        f"stock {stock:.0f} us and {counts[0]} launches; the plugin {plugin:.0f} us and {counts[1]} launches"
    )


if __name__ == "__main__":
    launches = _stub_launches()
    for layer in LAYERS:
        for size in ROWS:
            print(f"{layer}, {size} rows\t{_compare(layer, size, launches)}")
