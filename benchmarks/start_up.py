"""What the probe adds to starting a server."""

import time
from collections.abc import Iterator

from benchmarks import in_engine
from benchmarks.steps import BASE
from tests.support.machine import STOCK
from tests.support.offline import planted
from tests.support.server import serve

ROUNDS = 3


def measure() -> Iterator[tuple[str, str]]:
    probe, stock, plugin = map(min, zip(*(_round() for _ in range(ROUNDS)), strict=True))
    yield "The probe at start-up", f"{probe:.2f} s, or {probe / stock:.1%} of stock's start-up"
    yield "Start-up, until the server is healthy", f"{plugin / stock:.2f} times stock's {stock:.1f} s"


def _round() -> tuple[float, float, float]:
    with planted(in_engine.clock_the_probe, BASE) as engine:
        probe = engine.run(in_engine.probe_seconds)
    return probe, _seconds_to_serve(STOCK), _seconds_to_serve({})


def _seconds_to_serve(settings: dict[str, str]) -> float:
    started = time.perf_counter()
    with serve(BASE, settings=settings):
        return time.perf_counter() - started
