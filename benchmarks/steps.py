"""What the plugin adds to a step of SmolLM2-135M."""

import contextlib
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import in_engine
from tests.support.adapters import NORMS, TABLES, Adapter, train
from tests.support.machine import STOCK, reserve
from tests.support.models import Base
from tests.support.offline import offline, reference

BASE = Base(Path("HuggingFaceTB/SmolLM2-135M"), "LlamaForCausalLM")
PROMPTS = [random.Random(seed).choices(range(1000, 40_000), k=16) for seed in range(8)]
ROUNDS, STEPS = 5, 3
OPTIONS = {"max_loras": 1, "enable_prefix_caching": False, "kv_cache_memory_bytes": 2**27}
Times = tuple[float, float]  # reading the prompts, and decoding


def measure() -> Iterator[tuple[str, str]]:
    plain, dora = train(BASE, r=16), train(BASE, r=16, use_dora=True)
    saved = train(BASE, r=16, modules_to_save=[*TABLES, *NORMS])
    deployments = {
        "stock": (plain, STOCK),
        "closed": (plain, reserve("none", plain)),
        "open": (plain, {}),
        "dora": (dora, reserve("none", dora)),
        "saved": (saved, reserve("none", saved)),
    }
    rounds: dict[str, list[list[float]]] = {name: [] for name in deployments}
    with contextlib.ExitStack() as running:
        engines = {
            name: running.enter_context(offline(BASE, settings, **OPTIONS))
            for name, (_, settings) in deployments.items()
        }
        for engine in engines.values():
            engine.run(in_engine.keep_freed_memory)
            engine.run(in_engine.install_clock)
        for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine reaches them all
            for name, (adapter, _) in deployments.items():
                rounds[name].append(
                    engines[name].run(in_engine.step_seconds, PROMPTS, reference(adapter), STEPS)
                )
        stock, closed = (
            engines[n].run(in_engine.operators, PROMPTS, reference(plain)) for n in ("stock", "closed")
        )
    times = {name: _fastest(each) for name, each in rounds.items()}
    in_engine.keep_freed_memory()
    times["peft"] = _fastest([_peft_seconds(dora) for _ in range(3)])
    different = (stock - closed) + (closed - stock)
    yield (
        "Step, plain adapters, closed",
        f"{different.total()} of {stock.total()} operator calls differ from stock",
    )
    yield "Step, plain adapters, open", _ratio(times, "open", "stock", "stock")
    yield "Step with DoRA", _ratio(times, "dora", "closed", "plain LoRA")
    yield "Step with DoRA", _ratio(times, "dora", "peft", "PEFT's DoRA")
    yield "Step with a saved embedding, head and norms", _ratio(times, "saved", "closed", "plain LoRA")
    yield "Noise: the closed deployment", _ratio(times, "closed", "stock", "stock")


@torch.no_grad()
def _peft_seconds(adapter: Adapter) -> list[float]:
    seconds, tokens, cache = [], torch.tensor(PROMPTS), None
    for _ in range(STEPS):
        started = time.thread_time()
        output = adapter.oracle(input_ids=tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        seconds.append(time.thread_time() - started)
        tokens, cache = output.logits.argmax(-1), output.past_key_values
    return seconds


def _fastest(rounds: list[list[float]]) -> Times:
    return min(steps[0] for steps in rounds), min(step for steps in rounds for step in steps[1:STEPS])


def _ratio(times: dict[str, Times], ours: str, theirs: str, name: str) -> str:
    (prefill, decode), (their_prefill, their_decode) = times[ours], times[theirs]
    return (
        f"{prefill / their_prefill:.2f} (prefill) and {decode / their_decode:.2f} (decode) times {name}: "
        f"{prefill * 1000:.0f} and {decode * 1000:.0f} ms"
    )
