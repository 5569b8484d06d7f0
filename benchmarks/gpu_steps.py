"""What the plugin adds to a step of an 8B model on a GPU, compiled and replayed."""

import contextlib
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from benchmarks import in_engine, shapes
from benchmarks.ratios import summary
from tests.support.adapters import Adapter
from tests.support.machine import STOCK, reserve
from tests.support.offline import Engine, offline, reference

ROUNDS, STEPS, SLOTS = 5, 24, 8
BATCHES = {"decode 8": 8, "decode 64": 64}
PREFILL = (8, 256)  # requests, and tokens in each
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_loras": SLOTS,
    "max_model_len": 512,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 2048,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 2**29,
    "compilation_config": {"cudagraph_capture_sizes": list(BATCHES.values())},
}
ENGINE_BYTES, TABLES_BYTES = 18 * 2**30, 16 * 2**30


@dataclass
class Deployment:
    name: str
    adapter: Adapter
    settings: dict[str, str]
    size: int = ENGINE_BYTES


def measure() -> Iterator[tuple[str, str]]:
    plain, dora, saved = shapes.plain_dora_and_saved(shapes.config_alone("8B"))
    closed = Deployment("Plain LoRA, closed", plain, reserve("none", plain))
    others = [
        Deployment("Stock vLLM", plain, STOCK),
        Deployment("Plain LoRA, open", plain, {}),
        Deployment("DoRA", dora, reserve("none", dora)),
        Deployment(
            "Saved embedding, head and norms", saved, reserve("none", saved), ENGINE_BYTES + TABLES_BYTES
        ),
        Deployment(
            "Plain LoRA, idle `tables`", plain, reserve("none", "tables"), ENGINE_BYTES + TABLES_BYTES
        ),
    ]
    yield "Card", torch.cuda.get_device_name()
    for wave in _waves(others, torch.cuda.mem_get_info()[0] - closed.size):
        yield from _compare(closed, wave)


def _waves(deployments: list[Deployment], free: int) -> Iterator[list[Deployment]]:
    """As many at once as the card holds."""
    wave: list[Deployment] = []
    for deployment in deployments:
        if wave and sum(each.size for each in (*wave, deployment)) > free:
            yield wave
            wave = []
        wave.append(deployment)
    yield wave


def _compare(closed: Deployment, wave: list[Deployment]) -> Iterator[tuple[str, str]]:
    def start(deployment: Deployment) -> Engine:
        settings = deployment.settings | {"OMP_NUM_THREADS": "3"}
        engine = running.enter_context(offline(deployment.adapter.base, settings, **OPTIONS))
        one_round(engine, [reference(deployment.adapter)])  # loads the adapter, and compiles what is left
        return engine

    deployments = [closed, *wave]
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
        engines = list(zip(pool.map(start, deployments), deployments, strict=True))
        rounds = [[one_round(e, [reference(d.adapter)]) for e, d in engines] for _ in range(ROUNDS)]
        kernels = [e.run(in_engine.kernels, _prompts(8, 16), [reference(d.adapter)]) for e, d in engines]
    for index, deployment in enumerate(deployments):
        for step in rounds[0][0]:
            yield f"{deployment.name}: {step}", summary([[t[step] for t in turn] for turn in rounds], index)
        yield f"{deployment.name}: launches", f"{sum(count for count, _ in kernels[index].values()):.0f}"


def one_round(engine: Engine, adapters: in_engine.Adapters) -> dict[str, float]:
    def steps(requests: int, tokens: int, count: int) -> list[float]:
        return engine.run(in_engine.wall_seconds, _prompts(requests, tokens), adapters, count)

    times = {name: statistics.median(steps(size, 16, STEPS)[4:-2]) for name, size in BATCHES.items()}
    return times | {"prefill": min(sum(steps(*PREFILL, 1)) for _ in range(2))}


def _prompts(requests: int, tokens: int) -> list[list[int]]:
    return [random.Random(seed).choices(range(1000, 40_000), k=tokens) for seed in range(requests)]
