"""What loads do to a server's other requests, and whether a trainer can update an adapter all day."""

import contextlib
import gc
import itertools
import json
import shutil
import statistics
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import transformers

from benchmarks import shapes
from tests.support import oracle
from tests.support.adapters import Adapter, train
from tests.support.machine import STOCK, reserve
from tests.support.models import DECODER, Base, base_model, make_tokenizer, scratch
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, Server, serve

LOADS, UPDATES = 3, 500
Event = Callable[[], None]
_CONTROL_SECONDS = 3
_SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
_SIDES = {"stock": STOCK, "plugin": {}}


def wide_model() -> Base:
    base = Base(scratch() / "stalls", "LlamaForCausalLM")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | _SHAPE)).save_pretrained(base.path)
    make_tokenizer().save_pretrained(base.path)
    return base


def gaps() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    base = wide_model()
    plain = {rank: shapes.random_adapter(base, 100 + rank, rank=rank) for rank in (16, 64, 256)}
    kinds = {f"LoRA of rank {rank}": [each.copy() for _ in range(LOADS)] for rank, each in plain.items()}
    others = {
        "DoRA": [shapes.random_adapter(base, 10 + n, is_dora=True) for n in range(LOADS)],
        # Each rank is worked out afresh.
        "PiSSA": [
            shapes.random_adapter(base, 20 + n, rank=16 + n).with_config(init_lora_weights="pissa")
            for n in range(LOADS)
        ],
    }
    options = {"max_lora_rank": 256, "max_loras": 1, "max_model_len": 4096, "kv_cache_memory_bytes": 2**28}
    for side, settings in _SIDES.items():
        settings = RUN_TIME_LOADING | reserve("none", "dora") | settings
        with (
            # A forked server would otherwise copy its parent's pages in the middle of a step.
            serve(base, settings=settings, command=FORKED, habit=gc.unfreeze, **options) as server,
            _streaming(server) as moments,
        ):
            events: dict[str, list[Event]] = {
                "nothing happens": [partial(time.sleep, _CONTROL_SECONDS)] * LOADS,
                "another process computes": [_compute_elsewhere] * LOADS,
            }
            for kind, adapters in (kinds if side == "stock" else kinds | others).items():
                events[f"{kind} loads"] = [partial(server.load, each) for each in adapters]
            for what, repeats in events.items():
                usual, longest, seconds = zip(*(_watch(each, moments) for each in repeats), strict=True)
                gap = statistics.median(usual)
                result = f"{max(longest) / gap:.2f} times the usual {gap * 1000:.0f} ms"
                yield f"Longest gap while {what}, {side}", f"{result}; it takes {max(seconds):.2f} s"


def _compute_elsewhere() -> None:
    """Shows what sharing the processor costs, with no help from the server."""
    matrix, end = torch.randn(1024, 1024), time.perf_counter() + _CONTROL_SECONDS
    while time.perf_counter() < end:
        matrix @ matrix


def _watch(event: Event, moments: list[float]) -> tuple[float, float, float]:
    """The usual gap before it, the longest during it, and its own time."""

    def wait_for(tokens: int) -> None:
        wanted = len(moments) + tokens
        while len(moments) < wanted:
            time.sleep(0.05)

    wait_for(14)
    first, started = len(moments) - 1, time.perf_counter()
    event()
    seconds = time.perf_counter() - started
    wait_for(2)
    between = [later - earlier for earlier, later in itertools.pairwise(moments)]
    return statistics.median(between[first - 10 : first]), max(between[first:]), seconds


@contextlib.contextmanager
def _streaming(server: Server) -> Iterator[list[float]]:
    """Yields a list that gains the moment of each token."""
    body = {"model": "base", "prompt": [17], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    data, moments, stop = json.dumps(body | {"temperature": 0}).encode(), [], threading.Event()

    def listen() -> None:
        request = urllib.request.Request(
            f"{server.url}/v1/completions", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            for line in itertools.takewhile(lambda _: not stop.is_set(), reply):
                moments.extend([time.perf_counter()] * line.startswith(b"data"))

    with ThreadPoolExecutor() as pool:
        listening = pool.submit(listen)
        try:
            yield moments
        finally:
            stop.set()
            listening.result()


def updates() -> Iterator[tuple[str, str]]:
    """One slot, so that requests for the updated adapter wait behind another's, and it is evicted."""
    torch.set_num_threads(1)
    base = base_model("qwen3_shallow")
    other, *versions = (train(base, seed=seed) for seed in range(4))
    for side, settings in _SIDES.items():
        with serve(base, settings=RUN_TIME_LOADING | settings, command=FORKED, max_loras=1) as server:
            server.load(other)
            yield f"{UPDATES} updates under traffic, {side}", _update_often(server, other, versions)


def _update_often(server: Server, other: Adapter, versions: list[Adapter]) -> str:
    def reload(version: Adapter) -> Adapter:
        copy = version.copy()
        server.call("/v1/load_lora_adapter", lora_name=name.name, lora_path=str(copy.path), load_inplace=True)
        return copy

    def ask(adapter: Adapter) -> oracle.Completion:
        return server.complete(adapter, oracle.PROMPT[:4], max_tokens=1)

    name, stale, resident = replace(other, path=scratch() / "policy"), 0, []
    old = reload(versions[-1])
    with ThreadPoolExecutor() as pool:
        for number, version in zip(range(UPDATES), itertools.cycle(versions)):
            traffic = [pool.submit(ask, each) for each in (other, name)]
            try:
                new = reload(version)
                shutil.rmtree(old.path)
                old = new
                stale += oracle.error(version.oracle, ask(name), version.base) > oracle.TOLERANCE
                for request in traffic:
                    request.result()
            except RequestFailed as error:
                return f"failed at update {number + 1} ({str(error)[:60]}), after {stale} stale answers"
            processes = [server.process, *server.process.children(recursive=True)]
            resident.append(sum(process.memory_info().rss for process in processes))
    growth = (resident[-1] - resident[100]) / 2**20
    return f"no error, {stale} stale answers, {growth:+.1f} MiB from the hundredth on"
