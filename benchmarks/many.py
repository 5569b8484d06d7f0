"""Whether a server's loads and requests get slower as it holds more adapters."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from tests.support.adapters import train
from tests.support.models import base_model
from tests.support.server import FORKED, RUN_TIME_LOADING, serve

COUNTS, ROUNDS = (30, 2000), 30


def measure() -> Iterator[tuple[str, str]]:
    adapter = train(base := base_model("qwen2"))
    with serve(base, settings=RUN_TIME_LOADING, command=FORKED, max_cpu_loras=8) as server:
        load, loads = (
            partial(server.call, "/v1/load_lora_adapter", lora_path=str(adapter.path)),
            list[float](),
        )
        server.load(adapter)
        for count in COUNTS:
            loads += [_seconds(partial(load, lora_name=f"n{number}")) for number in range(len(loads), count)]
            ask = partial(server.complete, adapter, max_tokens=1, logprobs=0)
            warm = statistics.median(_seconds(ask) for _ in range(10 * ROUNDS))
            loading = statistics.median(loads[-ROUNDS:])
            yield (
                f"Beside {count:,} adapters",
                f"a load {loading * 1e3:.1f} ms; a warm request {warm * 1e3:.1f} ms",
            )


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
