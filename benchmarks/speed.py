"""No LoRA, stock vLLM and the plugin, on the same start-up adapters, on the CPU."""

import contextlib
import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import in_engine, shapes, steps
from tests.support.adapters import ATTENTION, LINEAR, Adapter
from tests.support.compiling import name_at_start_up
from tests.support.machine import STOCK, TRITON
from tests.support.models import Base, base_model
from tests.support.offline import Engine, planted, reference

ENGINES = ("no LoRA", "stock", "the plugin")
_DEFAULT = ["q_proj", "v_proj"]


@dataclass(frozen=True)
class Case:
    name: str
    adapters: tuple[tuple[list[str], int], ...]  # each one's targets and rank
    has_experts: bool = False


CASES = (
    Case("q_proj and v_proj, rank 8", ((_DEFAULT, 8),)),
    Case("all-linear, rank 16", ((LINEAR, 16),)),
    Case("Four adapters of mixed ranks", ((_DEFAULT, 8), (_DEFAULT, 32), (ATTENTION, 16), (LINEAR, 8))),
    Case("Attention only, on experts", ((ATTENTION, 16),), has_experts=True),
)


def measure() -> Iterator[tuple[str, str]]:
    for number, case in enumerate(CASES):
        base = _base(case)
        adapters = [
            shapes.random_adapter(base, 10 * number + index, rank=rank, targets=targets)
            for index, (targets, rank) in enumerate(case.adapters, 1)
        ]
        yield f"{case.name}: LoRA launches", _launches(case, adapters)
        if not case.has_experts:  # whose kernels run here only in Triton's interpreter
            yield from _on_the_cpu(case, adapters)


def _base(case: Case) -> Base:
    return base_model("qwen3_moe") if case.has_experts else steps.BASE


def _start(
    name: str, case: Case, adapters: list[Adapter], settings: dict[str, str], **options: object
) -> contextlib.AbstractContextManager[Engine]:
    """Stock gets the flags that it needs to batch them all. The plugin raises the rank by itself."""
    highest = max(16, *(rank for _, rank in case.adapters))
    options |= {"max_loras": len(adapters), "enable_lora": name != ENGINES[0]}
    options |= {"max_lora_rank": highest} if name == ENGINES[1] else {}
    habit = functools.partial(name_at_start_up, [str(adapter.path) for adapter in adapters])
    return planted(habit, adapters[0].base, settings | (STOCK if name != ENGINES[2] else {}), **options)


def _references(name: str, adapters: list[Adapter]) -> list[in_engine.Reference | None]:
    return [None] if name == ENGINES[0] else list(map(reference, adapters))


def _launches(case: Case, adapters: list[Adapter]) -> str:
    counts = []
    for name in ENGINES[1:]:
        with _start(name, case, adapters, TRITON, dtype="float16", load_format="dummy") as engine:
            counts.append(engine.run(in_engine.lora_launches, [[5, 6]] * 4, _references(name, adapters)))
    return f"{counts[0]} on stock, {counts[1]} with the plugin"


def _on_the_cpu(case: Case, adapters: list[Adapter]) -> Iterator[tuple[str, str]]:
    with contextlib.ExitStack() as running:
        engines = [
            (
                running.enter_context(_start(name, case, adapters, {}, **steps.OPTIONS)),
                _references(name, adapters),
            )
            for name in ENGINES
        ]
        rounds = steps.timed_rounds(engines)
    decoding = [step for each in rounds for step in each[1:]]
    for kind, turns in (("decode", decoding), ("prefill", [each[0] for each in rounds])):
        none, stock, ours = (statistics.median(turn[index] for turn in turns) * 1000 for index in range(3))
        ratio = statistics.median(turn[2] / turn[1] for turn in turns)
        share = statistics.median((turn[2] - turn[0]) / (turn[1] - turn[0]) for turn in turns)
        times = f"{none:.0f}, {stock:.0f} and {ours:.0f} ms"
        yield (
            f"{case.name}: {kind}",
            f"{times}; {ratio:.2f} of stock's step; {share:.2f} of what its LoRA adds",
        )
