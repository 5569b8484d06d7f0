"""The LoRA kernels by themselves. These functions run in a process where Triton interprets, or has a GPU."""

import contextlib
import random
from itertools import accumulate
from unittest import mock

import torch

from tests.support.machine import GPU_DTYPE

DEVICE = torch.device("cuda", 0) if GPU_DTYPE else torch.device("cpu")


def build(slots, rank, inputs, widths, kept=None, dtype=torch.float16, is_invariant=False, most_rows=600):
    """Kernels with random factors, for the slices in `kept`."""
    from vllm_lora_compat.layers.launches import LayerShape
    from vllm_lora_compat.layers.linear_kernels import LinearKernels

    *starts, outputs = accumulate(widths, initial=0)
    starts, widths = (tuple(each[index] for index in kept or range(len(widths))) for each in (starts, widths))
    shape = LayerShape(slots, rank, inputs, outputs, starts, widths, most_rows, is_invariant, dtype, DEVICE)
    kernels = LinearKernels(shape, torch.full((most_rows,), -1, device=DEVICE), torch.tensor([False]))
    kernels.a.normal_(0, inputs**-0.5)
    kernels.b.normal_(0, rank**-0.5)
    return kernels


def drawn(seed):
    """Kernels, an input, the base's product and each row's slot. Some slots are out of range."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    widths = [draw.choice([1, 7, 16, 48, 64, 130]) for _ in range(draw.choice([1, 1, 2, 3, 4, 7]))]
    kept = sorted(draw.sample(range(len(widths)), draw.randint(1, len(widths))))
    slots, rank = draw.choice([1, 2, 3, 8, 9, 33]), draw.choice([1, 8, 16, 32, 64, draw.randint(2, 63)])
    rows = draw.choice([1, 2, 16, 17, 70, 128, 129, 513])
    inputs = draw.choice([5, 64, 300, 1100, 4200] if rows * slots < 600 else [5, 64, 300])
    dtype = draw.choice([torch.float16, torch.bfloat16])
    kernels = build(slots, rank, inputs, widths, kept, dtype, is_invariant=draw.random() < 0.2)
    used = [*draw.sample(range(slots), min(slots, 4)), -1, slots]
    row_slots = torch.tensor([used[0], *draw.choices(used, k=rows - 1)])
    output_dtype = torch.float32 if draw.random() < 0.2 else dtype  # as a router's
    return (
        kernels,
        torch.randn(rows, inputs).to(dtype),
        torch.randn(rows, sum(widths)).to(output_dtype),
        row_slots,
    )


def run(kernels, x, base, slots):
    kernels.slots[: len(slots)] = slots
    y = base.to(DEVICE, copy=True)
    kernels.finish(kernels.start(x.to(DEVICE)), y)
    return y.cpu()


def expected(kernels, x, base, slots):
    """Row by row, and without the product's own reference."""
    y = base.double()
    for start, (a, b) in zip(kernels.shape.starts, kernels.factors(), strict=True):
        for row, slot in enumerate(slots.tolist()):
            if 0 <= slot < len(a):
                change = b[slot].cpu().double() @ (a[slot].cpu().double() @ x[row].double())
                y[row, start : start + len(change)] += change
    return y


@contextlib.contextmanager
def scratch_full_of(value):
    from vllm_lora_compat.layers.launches import Shrink

    usual = Shrink.allocate
    with mock.patch.object(Shrink, "allocate", lambda *args: tuple(t.fill_(value) for t in usual(*args))):
        yield


def compare(seed):
    """The kernels' result, plain torch's, the base's, the result beside NaN, and the row that got NaN."""
    kernels, x, base, slots = drawn(seed)
    with scratch_full_of(0):
        actual = run(kernels, x, base, slots)
    plain, row = expected(kernels, x, base, slots), seed % len(x)
    x[row] = torch.nan
    with scratch_full_of(torch.nan):
        beside_nan = run(kernels, x, base, slots)
    return (
        [each.double().numpy() for each in (actual, plain, base, beside_nan)],
        row,
        torch.finfo(x.dtype).eps,
    )


def results_in_batches(is_invariant):
    """How many results 16 rows get, in batches of each tiling's size and beside rows of other slots."""
    torch.manual_seed(0)
    kernels, results = build(3, 64, 2100, [16] * 7, is_invariant=is_invariant), set()
    watched = torch.randn(16, 2100).half()
    for rows, others in ((16, 0), (40, 2), (130, 0), (520, -1)):
        x, slots = torch.randn(rows, 2100).half(), torch.full((rows,), others)
        # They keep their place, since the order of NumPy's sums in the interpreter depends on it.
        x[:16], slots[:16] = watched, 1
        results.add(run(kernels, x, torch.zeros(rows, 16 * 7), slots)[:16].numpy().tobytes())
    return len(results)


def error_past_32_bits():
    """With rows of x and y, and the last slot's factors, more than 2**31 values into their tensors."""
    torch.manual_seed(0)
    kernels, slots = build(1, 64, 2048, [2048], most_rows=3), 2**14 + 2
    a, b = (each[0] for each in kernels.factors()[0])
    x, base = torch.randn(3, 2048).half(), torch.randn(3, 2048).half()
    plain = expected(kernels, x, base, torch.zeros(3, dtype=torch.long))
    # Pages that nothing writes take no memory on a CPU.
    wide = torch.empty(3, 2**30 + 16, dtype=torch.float16, device=DEVICE)
    wide[:, :2048], wide[:, 2048:4096] = x, base
    kernels.a = torch.empty(1, slots, 64, 2048, dtype=torch.float16, device=DEVICE)
    kernels.b = torch.empty(slots * 2048 * 64, dtype=torch.float16, device=DEVICE)
    kernels.a[0, -1], kernels.b[-b.numel() :] = a, b.flatten()
    kernels.slots.fill_(slots - 1)
    with _without_copying_back():
        kernels.finish(kernels.start(wide[:, :2048]), wide[:, 2048:4096])
    return (wide[:, 2048:4096].cpu() - plain).abs().max().item(), (plain - base).abs().max().item()


@contextlib.contextmanager
def _without_copying_back():
    """The interpreter would copy each tensor onto itself afterwards, which touches every page."""
    if GPU_DTYPE:
        yield
        return
    from triton.runtime.interpreter import GridExecutor

    with mock.patch.object(GridExecutor, "_restore_args_dev"):
        yield


def order_in_a_capture():
    """What the operators ask of CUDA's streams while a graph is captured, and their error then."""
    from vllm_lora_compat.layers import launches, linear_kernels

    events, current = [], ["main"]

    class Stream(str):
        def wait_stream(self, other):
            events.append(f"{self} waits for {other}")

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def noting(cls, method):
        def call(*args, **kwargs):
            events.append(f"{cls.__name__}.{method} on {current[-1]}")
            return usual(*args, **kwargs)

        usual = getattr(cls, method)
        return mock.patch.object(cls, method, call)

    torch.manual_seed(0)
    kernels, slots = build(2, 8, 64, [32]), torch.tensor([1, -1, 0])
    x, base = torch.randn(3, 64).half(), torch.randn(3, 32).half()
    run(kernels, x, base, slots)
    with (
        mock.patch.multiple(
            linear_kernels, _is_captured=lambda _: True, _second_stream=lambda _: Stream("second")
        ),
        mock.patch.multiple(torch.cuda, stream=on, current_stream=lambda: Stream(current[-1])),
        noting(launches.Shrink, "allocate"),
        noting(launches.Shrink, "launch"),
        noting(launches.Expand, "launch"),
    ):
        started, y = kernels.start(x), base.clone()
        events.append("the base's product")
        kernels.finish(started, y)
    return events, (y - expected(kernels, x, base, slots)).abs().max().item()


def metadata_differences(seed):
    """The fields in which the host's metadata for vLLM's kernels differs from vLLM's own, over 20 batches."""
    from vllm.lora.ops.triton_ops import LoRAKernelMeta

    from vllm_lora_compat.engine.worker.step.kernel_metadata import HostMetadata

    draw, differing = random.Random(seed), set()
    theirs, ours = (LoRAKernelMeta.make(5, 40, DEVICE) for _ in range(2))
    names = [name for name in theirs.__dataclass_fields__ if isinstance(getattr(theirs, name), torch.Tensor)]
    for name in names:
        getattr(ours, name).copy_(getattr(theirs, name))
    host = HostMetadata(ours, 5, may_pin=True)
    for _ in range(20):
        host.slots = draw.choices(draw.sample(range(-1, 5), draw.randint(1, 6)), k=draw.choice([1, 3, 40]))
        host.prepare_tensors(None)
        theirs.prepare_tensors(torch.tensor(host.slots, device=DEVICE))
        differing |= {name for name in names if not torch.equal(getattr(ours, name), getattr(theirs, name))}
    return differing, len(names)
