"""What factors on `kv_b_proj`, and a saved gated norm, add to a step of a two-layer model."""

import contextlib
import functools
from collections.abc import Iterator

from benchmarks import in_engine, steps
from benchmarks.ratios import summary
from tests.support.adapters import Adapter, train
from tests.support.compiling import name_at_start_up
from tests.support.machine import STOCK
from tests.support.models import base_model
from tests.support.offline import offline, planted, reference
from tests.zoo.shrinking import shrunk

PROMPTS = [list(range(first, first + 16)) for first in range(8)]


def measure() -> Iterator[tuple[str, str]]:
    latent, hybrid = base_model("deepseek"), shrunk("Qwen3_5ForCausalLM")
    targets = ["o_proj", "down_proj"]
    yield from _compare(
        train(latent, target_modules=targets),
        {
            "LoRA on kv_b_proj": train(latent, target_modules=[*targets, "kv_b_proj"]),
            "DoRA on all three": train(latent, target_modules=[*targets, "kv_b_proj"], use_dora=True),
        },
    )
    saved = train(hybrid, target_modules=targets, modules_to_save=["linear_attn.norm"])
    yield from _compare(train(hybrid, target_modules=targets), {"A saved gated norm": saved})


def _compare(plain: Adapter, others: dict[str, Adapter]) -> Iterator[tuple[str, str]]:
    with contextlib.ExitStack() as running:
        engines = []
        for adapter in (plain, *others.values()):
            habit = functools.partial(name_at_start_up, [str(adapter.path)])
            engines.append(
                (running.enter_context(planted(habit, plain.base, **steps.OPTIONS)), [reference(adapter)])
            )
        rounds = steps.timed_rounds(engines, PROMPTS)
    for index, name in enumerate(others, 1):
        yield f"{name}: decode", summary([step for each in rounds for step in each[1:]], index)
        yield f"{name}: prefill", summary([each[0] for each in rounds], index)
    counts = []
    for settings in (STOCK, {}):
        with offline(plain.base, settings, **steps.OPTIONS) as engine:
            engine.run(in_engine.wall_seconds, PROMPTS, [reference(plain)], 1)
            counts.append(engine.run(in_engine.operators, PROMPTS, [reference(plain)]))
    yield (
        f"Neither, on an open {plain.base.model_class}",
        f"{counts[1].total()} operator calls; stock has {counts[0].total()}",
    )
