"""What PEFT's other methods cost SmolLM2-135M, beside plain LoRA."""

import contextlib
import random
import statistics
from collections.abc import Iterator

import peft

from benchmarks import in_engine
from benchmarks.ratios import summary
from benchmarks.steps import BASE, OPTIONS, timed_rounds
from tests.support.adapters import LINEAR, NORMS, train
from tests.support.machine import reserve
from tests.support.offline import offline, reference

CONTEXT, INVOCATION, QUESTION = 1000, [7, 8, 9], 13


def steps() -> Iterator[tuple[str, str]]:
    """Each with the rank of the plain LoRA, where it has one."""
    configs = {
        "Plain LoRA": peft.LoraConfig(r=16, target_modules=LINEAR),
        "AdaLoRA": peft.AdaLoraConfig(init_r=16, total_step=9, target_modules=LINEAR),
        "VeRA": peft.VeraConfig(r=16, target_modules=LINEAR),
        "LoHa": peft.LoHaConfig(r=4, target_modules=LINEAR),
        "IA3": peft.IA3Config(),
        "LN tuning": peft.LNTuningConfig(target_modules=NORMS),
        "Trainable tokens": peft.TrainableTokensConfig(token_indices=list(range(1000, 1016))),
    }
    with contextlib.ExitStack() as running:
        engines = []
        for config in configs.values():
            adapter = train(BASE, config=config)
            engine = running.enter_context(offline(BASE, reserve("none", adapter), **OPTIONS))
            engines.append((engine, [reference(adapter)]))
        rounds = timed_rounds(engines)
    for index, name in enumerate(configs):
        yield f"{name}: decode", summary([step for each in rounds for step in each[1:]], index)
        yield f"{name}: prefill", summary([each[0] for each in rounds], index)


def first_token() -> Iterator[tuple[str, str]]:
    """After the base model has read the context."""
    plain = train(BASE, r=16)
    activated = train(BASE, r=16, task_type="CAUSAL_LM", alora_invocation_tokens=INVOCATION)
    options = {"enable_prefix_caching": True, "block_size": 32, "kv_cache_memory_bytes": 2**29}
    turns = []
    with offline(BASE, max_model_len=1100, max_num_batched_tokens=1100, **options) as engine:
        for seed in range(4):  # the first loads the adapters
            words = random.Random(seed).choices(range(1000, 40_000), k=CONTEXT + QUESTION)
            prompt = [*words[:CONTEXT], *INVOCATION, *words[CONTEXT:]]
            engine.run(in_engine.wall_seconds, [words[:CONTEXT]], [None], 1)
            turns += [
                [
                    sum(engine.run(in_engine.wall_seconds, [prompt], [reference(each)], 1))
                    for each in (plain, activated)
                ]
            ]
    slow, quick = (statistics.median(column) for column in zip(*turns[1:], strict=True))
    yield (
        "First token, activated LoRA",
        f"{quick:.2f} s against plain LoRA's {slow:.2f} s, or 1/{slow / quick:.1f}",
    )
