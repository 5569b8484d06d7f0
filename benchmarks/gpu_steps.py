"""Milliseconds for a step of an 8B model on a GPU, compiled and replayed: no LoRA, stock vLLM and the plugin.

The engines that fit on the card start together and take turns, so the card must be otherwise idle.
"""

import contextlib
import functools
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from benchmarks import in_engine, shapes
from tests.support.adapters import ATTENTION, NORMS, TABLES, Adapter
from tests.support.compiling import name_at_start_up
from tests.support.machine import STOCK, reserve
from tests.support.models import Base, scratch
from tests.support.offline import Engine, planted

ROUNDS, STEPS = 2, 20
BATCHES = (1, 16, 64, 256)
PREFILL = (8, 256)  # requests, and tokens in each
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_loras": 8,
    "max_model_len": 512,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 2048,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 3 * 2**29,
    "compilation_config": {"cudagraph_capture_sizes": [1, 16, 32, 48, 64, 128, 192, 256, 320, 384, 512]},
}
_NO_LORA = {"enable_lora": False, "max_loras": None}
_FP8, _MANY, _CLOSED = {"quantization": "fp8"}, {"max_loras": 32}, {"max_loras": None}

Traffic = dict[str, list[Adapter | None]]  # by the row's name: the adapters that its requests take in turn


@dataclass
class Deployment:
    name: str
    base: Base
    gibibytes: int  # of the card
    traffic: Traffic
    settings: dict[str, str] = field(default_factory=dict)
    options: dict[str, object] = field(default_factory=dict)
    static: Adapter | None = None  # as in --lora-modules


def deployments() -> list[Deployment]:
    base, experts = shapes.config_alone("8B"), shapes.config_alone("experts")
    plain, dora = shapes.random_adapter(base, 1), shapes.random_adapter(base, 2, is_dora=True)
    default = shapes.random_adapter(base, 3, rank=8, targets=["q_proj", "v_proj"])
    saved = shapes.random_adapter(base, 4, saves=(*TABLES, *NORMS))
    attention = shapes.random_adapter(experts, 5, targets=ATTENTION)
    untuned: Traffic = {"base requests": [None]}
    eight: Traffic = {"8 adapters": [plain] * 8}
    usual: Traffic = untuned | {"1 adapter": [plain]} | eight
    many: Traffic = {"32 adapters": [plain] * 32}
    on_default: Traffic = {"q_proj and v_proj": [default]}
    on_attention: Traffic = {"attention only": [attention]}
    return [
        Deployment("no LoRA", base, 18, untuned, STOCK, _NO_LORA),
        Deployment("stock", base, 19, usual | on_default, STOCK),
        Deployment("plugin", base, 19, usual, reserve("none")),
        Deployment("plugin, open", base, 19, usual),
        Deployment("plugin, closed", base, 18, on_default, {}, _CLOSED, default),
        Deployment("plugin, closed for DoRA", base, 19, untuned | {"DoRA": [dora]}, {}, _CLOSED, dora),
        Deployment(
            "plugin, closed for tables", base, 21, {"saved tables and norms": [saved]}, {}, _CLOSED, saved
        ),
        Deployment("FP8, no LoRA", base, 12, untuned, STOCK, _NO_LORA | _FP8),
        Deployment("FP8, stock", base, 13, eight, STOCK, _FP8),
        Deployment("FP8, plugin", base, 13, eight, reserve("none"), _FP8),
        Deployment("32 slots, stock", base, 21, many, STOCK, _MANY),
        Deployment("32 slots, plugin", base, 21, many, reserve("none"), _MANY),
        Deployment("experts, no LoRA", experts, 17, untuned, STOCK, _NO_LORA),
        Deployment("experts, stock", experts, 19, on_attention, STOCK, {"max_loras": 1}),
        Deployment("experts, plugin, closed", experts, 18, on_attention, {}, _CLOSED, attention),
    ]


def measure() -> Iterator[tuple[str, str]]:
    yield "Card", torch.cuda.get_device_name()
    yield "Requests in a decoding step", " ".join(f"{each:>7}" for each in (*BATCHES, "prefill"))
    for wave in _waves(deployments(), torch.cuda.mem_get_info()[0] / 2**30 - 2):
        yield from compare(wave)


def _waves(every: list[Deployment], gibibytes: float) -> Iterator[list[Deployment]]:
    """As many at once as the card holds."""
    wave: list[Deployment] = []
    for deployment in every:
        if wave and sum(each.gibibytes for each in (*wave, deployment)) > gibibytes:
            yield wave
            wave = []
        wave.append(deployment)
    yield wave


def compare(wave: list[Deployment]) -> Iterator[tuple[str, str]]:
    """Each figure is the lower of the rounds."""

    def start(deployment: Deployment) -> Engine:
        habit = functools.partial(
            name_at_start_up, [str(deployment.static.path)] if deployment.static else []
        )
        settings = deployment.settings | {"VLLM_CACHE_ROOT": str(scratch() / f"cache-{id(deployment)}")}
        settings |= {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
        engine = running.enter_context(
            planted(habit, deployment.base, settings, **OPTIONS | deployment.options)
        )
        _one_round(engine, max(deployment.traffic.values(), key=len))  # compiles what is left
        return engine

    with contextlib.ExitStack() as running, ThreadPoolExecutor(len(wave)) as pool:
        rows = [
            (f"{deployment.name}: {name}", engine, adapters)
            for deployment, engine in zip(wave, list(pool.map(start, wave)), strict=True)
            for name, adapters in deployment.traffic.items()
        ]
        rounds = [[_one_round(engine, adapters) for _, engine, adapters in rows] for _ in range(ROUNDS)]
    for index, (name, _, _) in enumerate(rows):
        columns = zip(*(each[index] for each in rounds), strict=True)
        yield name, " ".join(f"{1000 * min(seconds):7.2f}" for seconds in columns)


def _one_round(engine: Engine, adapters: list[Adapter | None]) -> list[float]:
    """Seconds for the median decoding step of each batch, and for a prefill."""
    # One folder under several ids is several adapters to the engine.
    references = [
        each and (f"{each.id}-{n}", 100 * each.id + n, str(each.path)) for n, each in enumerate(adapters)
    ]

    def steps(requests: int, tokens: int, count: int) -> list[float]:
        prompts = [random.Random(seed).choices(shapes.TOKEN_IDS, k=tokens) for seed in range(requests)]
        return engine.run(in_engine.wall_seconds, prompts, references, count)

    decoding = [statistics.median(steps(size, 8, STEPS)[4:-3]) for size in BATCHES]
    return [*decoding, min(sum(steps(*PREFILL, 1)) for _ in range(2))]
