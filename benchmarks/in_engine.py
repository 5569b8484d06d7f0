"""Measurements that run inside an engine's process."""

import ctypes
import gc
import itertools
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tests.support import in_engine

Reference = tuple[str, int, str]
Adapters = list[Reference | None]  # the prompts take them in turn
_seconds: list[float] = []


def keep_freed_memory() -> None:
    """As a GPU's allocator does. glibc returns it at whim, and the page faults add up to half a prefill."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def install_clock() -> None:
    """Times each step's forward pass and output head, less the stand-in for attention."""
    import vllm._cpu_ops as kernels
    from vllm.v1.worker.gpu.sample import sampler

    sampler.gumbel_sample = lambda logits, *_, **__: logits.argmax(-1)  # untimed, and slow in the interpreter

    def timed(function: Callable[..., Any], sign: int, starts_step: bool = False) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            _seconds.extend([0.0] * starts_step)
            started = time.thread_time()
            result = function(*args, **kwargs)
            _seconds[-1] += sign * (time.thread_time() - started)
            return result

        return call

    model = in_engine.model_runner().model
    model.forward, model.compute_logits = timed(model.forward, 1, True), timed(model.compute_logits, 1)
    kernels.cpu_attention_with_kv_cache = timed(kernels.cpu_attention_with_kv_cache, -1)


def add_requests(prompts: list[list[int]], adapters: Adapters, steps: int) -> None:
    """The first step reads the prompts. The others decode."""
    from vllm import SamplingParams

    engine, requests = in_engine.llm.llm_engine, itertools.cycle(map(in_engine.lora_request, adapters))
    sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
    for prompt, request in zip(prompts, requests, strict=False):
        engine.add_request(str(uuid.uuid4()), {"prompt_token_ids": prompt}, sampling, lora_request=request)


def next_step_seconds() -> float:
    """By the clock of `install_clock`."""
    _seconds.clear()
    while not _seconds:
        assert in_engine.llm.llm_engine.has_unfinished_requests()
        in_engine.llm.llm_engine.step()
    return _seconds[0]


def finish() -> list[float]:
    """The wall time of each whole step that was left, with its scheduling and sampling."""
    engine, moments = in_engine.llm.llm_engine, [time.perf_counter()]
    while engine.has_unfinished_requests():
        engine.step()
        moments.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(moments)]


def wall_seconds(prompts: list[list[int]], adapters: Adapters, steps: int) -> list[float]:
    add_requests(prompts, adapters, steps)
    return finish()


def operators(prompts: list[list[int]], adapters: Adapters) -> Counter[str]:
    with torch.profiler.profile() as profile:
        wall_seconds(prompts, adapters, 2)
    return Counter({event.key: event.count for event in profile.key_averages() if "::" in event.key})


def lora_launches(prompts: list[list[int]], adapters: Adapters) -> int:
    """Of vLLM's and the plugin's Triton kernels for LoRA, in one decoding step. None of them is run."""
    from triton.runtime.interpreter import GridExecutor

    launched, usual = [], GridExecutor.__call__

    def launch(kernel: GridExecutor, *args: Any, **kwargs: Any) -> None:
        if "lora" in kernel.fn.__module__:
            launched.append(kernel.fn.__name__)
        else:
            usual(kernel, *args, **kwargs)

    GridExecutor.__call__, totals = launch, []
    for steps in (1, 2):
        wall_seconds(prompts, adapters, steps)
        totals.append(len(launched))
    return totals[1] - 2 * totals[0]


def clock_the_probe() -> None:
    from vllm_lora_compat.engine.worker.model.probe import Probe

    observe = Probe.observe

    def timed(*args: Any) -> Any:
        started = time.perf_counter()
        observed = observe(*args)
        if observed:
            _seconds.append(time.perf_counter() - started)
        return observed

    Probe.observe = timed


def probe_seconds() -> float:
    (seconds,) = _seconds  # none if the probe failed
    return seconds


def skip_weights() -> None:
    """Loading an adapter reads no base weight, so a large model's can stay untouched pages."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.v1.worker.cpu_worker import CPUWorker

    DummyModelLoader.load_weights = lambda *_: None
    CPUWorker._should_warm_up_model = lambda _: False


def load_cost(adapter: Reference) -> tuple[float, int]:
    """Seconds and growth in peak resident bytes, from the files to an adapter that is ready for a slot."""
    manager = in_engine.model_runner().lora_manager
    manager.remove_all_adapters()
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = _peak(), time.perf_counter()
    manager._adapter_manager.add_adapter(manager._load_adapter(in_engine.lora_request(adapter)))
    return time.perf_counter() - started, _peak() - before


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
