"""Compiles the LoRA kernels for an NVIDIA chip, without one, and prints what each tiling takes as JSON.

python -m tests.support.chips CAPABILITY RANK SLOTS DTYPE [invariant]
"""

import json
import sys
import types

import torch

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # that one program may take


def pretend(capability):
    """Gives Triton a driver that describes this chip, and can load nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    properties = {"max_shared_mem": 1024 * SHARED_KIB[capability]}
    driver = types.SimpleNamespace(
        utils=types.SimpleNamespace(get_device_properties=lambda _device: properties),
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return driver


def main(capability, rank, slots, dtype, is_invariant=""):
    from vllm_lora_compat.layers import launches, triton_kernels

    def compiled():
        kernels = (triton_kernels.shrink_kernel, triton_kernels.reduce_kernel, triton_kernels.expand_kernel)
        return sum(len(kernel.device_caches[0][0]) for kernel in kernels)

    pretend(int(capability))
    dtype, slices = getattr(torch, dtype), ((0, 4096, 5120), (4096, 1024, 1024))
    shape = launches.LayerShape(
        int(slots), int(rank), 8192, 6144, *slices, 2048, bool(is_invariant), dtype, torch.device("cpu")
    )
    pairs = list(zip(launches.shrinks(shape), launches.expands(shape, dtype), strict=True))
    at_start_up, shared, is_tuned = compiled(), [], []
    for rows in (1, 2, 15, 16, 17, 33, 128, 129, 512, 513, 2047, 2048):
        shrink, expand = pairs[shape.tiling_index(rows)]
        x, y, factors = (torch.empty(rows, width, dtype=dtype) for width in (8192, 6144, 1))
        row_slots, scratch = torch.empty(2048, dtype=torch.int64), shrink.allocate(rows)
        shared.append(shrink.launch(x, factors, row_slots, rows, scratch, warmup=True).metadata.shared / 1024)
        shared.append(
            expand.launch(y, scratch[1], factors, row_slots, rows, warmup=True).metadata.shared / 1024
        )
        is_tuned.append((shrink.tiling, expand.tiling) == shape.tilings_for(rows))
    print(
        json.dumps(
            {"kib": max(shared), "is_tuned": all(is_tuned), "compiled_later": compiled() - at_start_up}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
