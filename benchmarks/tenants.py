"""One tenant's latency beside another whose adapter is hostile."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.support import folders, hostile
from tests.support.adapters import CONFIG, TABLES, Adapter, train
from tests.support.machine import reserve
from tests.support.methods import train_method
from tests.support.models import base_model
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, Server, serve

ROUNDS, CLIENTS, PAUSE_SECONDS = 15, 6, 0.25
CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = (
    "{% set many = range(99999 if 'spin' in messages[0].content else 1) %}"
    "{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}."
)


def measure() -> Iterator[tuple[str, str]]:
    base = base_model("qwen2")
    plain, merged = train(base), train_method(base, "OFT")
    victim = plain.with_file("chat_template.jinja", folders.CHATML.encode())
    huge = train(base, target_modules=TABLES).with_tensors(
        lambda saved: {key: each.fill_(2e38) if "lora_B" in key else each for key, each in saved.items()}
    )
    panicking = folders.with_steps(plain, decoder=folders.STRIPS_ENDS)
    multiplying = folders.with_steps(plain, normalizer=folders.replacing("a", 30 * "b"))
    slow, stalled = plain.with_file("chat_template.jinja", ENDLESS.encode()), plain.copy()
    with serve(base, settings=RUN_TIME_LOADING | reserve(merged), command=FORKED, max_cpu_loras=8) as server:
        for adapter in (victim, multiplying, slow):
            server.load(adapter)
        spin = [{"role": "user", "content": "spin"}]
        long_text = partial(server.call, "/v1/completions", model=multiplying.name, prompt=1000 * "a")
        beside = {
            "nothing": contextlib.nullcontext(),
            "loads of a value that overflows": _repeating(partial(server.load, huge), 1),
            "loads of a tokenizer that panics": _repeating(partial(server.load, panicking), 1),
            "a normaliser that multiplies its text": _repeating(long_text, CLIENTS),
            "a template that runs to its limit": _repeating(partial(_chat, server, slow, spin), CLIENTS),
            "storage that has stalled": _stalling(server, stalled),
            "three merges that hang": _hanging(server, merged),
        }
        _latencies(server, victim, plain)  # to warm up
        for what, trouble in beside.items():
            usual = _latencies(server, victim, plain)
            with trouble:
                during = _latencies(server, victim, plain)
            parts = zip(("a chat", "a load"), usual, during, strict=True)
            yield f"Beside {what}", "; ".join(f"{n} {b / a:.2f} times {a * 1000:.0f} ms" for n, a, b in parts)


def _chat(server: Server, adapter: Adapter, messages: list[dict[str, str]]) -> None:
    server.call("/v1/chat/completions", model=adapter.name, messages=messages, max_tokens=4, ignore_eos=True)


def _latencies(server: Server, victim: Adapter, plain: Adapter) -> list[float]:
    """The median time of a chat, and of loading another adapter."""
    rounds = []
    for fresh in (plain.copy() for _ in range(ROUNDS)):
        rounds.append([_seconds(partial(_chat, server, victim, CHAT)), _seconds(partial(server.load, fresh))])
        server.unload(fresh)
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@contextlib.contextmanager
def _repeating(call: Callable[[], object], clients: int) -> Iterator[None]:
    def repeat() -> None:
        while not stop.is_set():
            with contextlib.suppress(RequestFailed):
                call()
            stop.wait(PAUSE_SECONDS)

    stop = threading.Event()
    with ThreadPoolExecutor(clients) as pool:
        for _ in range(clients):
            pool.submit(repeat)
        time.sleep(1)
        try:
            yield
        finally:
            stop.set()


@contextlib.contextmanager
def _stalling(server: Server, adapter: Adapter) -> Iterator[None]:
    with ThreadPoolExecutor(CLIENTS) as pool, hostile.stalled(adapter.path / CONFIG):
        for number in range(CLIENTS):
            pool.submit(
                server.call,
                "/v1/load_lora_adapter",
                lora_name=f"stalled-{number}",
                lora_path=str(adapter.path),
            )
        time.sleep(1)
        yield


@contextlib.contextmanager
def _hanging(server: Server, adapter: Adapter) -> Iterator[None]:
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(server.load, adapter.copy())
        with hostile.hung_merges(server, 3):
            time.sleep(1)
            yield
