"""Long, chunked and sharded batches."""

import random

import pytest

from tests.support import kinds
from tests.support.adapters import train
from tests.support.machine import FORK, IS_OLD, RELEASE, TRITON, reserve
from tests.support.models import VOCABULARY, base_model
from tests.support.offline import EngineError, offline
from tests.support.oracle import HALF_TOLERANCE, assert_matches_peft

SHARDED = [
    "embedding_lora",
    "tables",
    "shrunk_tables",
    "norms",
    "linear_layers",
    "dora",
    "bias",
    "trainable_tokens",
]


def long_prompt(length):
    return random.Random(0).choices(range(256), k=length)


def test_prompt_logprobs_in_a_mixed_batch_of_more_than_1024_tokens():
    base = base_model("qwen2")
    adapters = [train(base, seed=seed, **kinds.KINDS["embedding_lora"]) for seed in (1, 2)]
    with offline(base, max_model_len=512, max_num_batched_tokens=2048) as engine:
        # The second adapter's prompt lies across row 1,024.
        kinds.assert_mixed_batch(engine, base, adapters, prompt=long_prompt(400))


@pytest.mark.releases(">=0.9")
def test_chunked_prefill():
    base = base_model("qwen2")
    adapters = list(kinds.train_all(base, ["embedding_lora", "dora", "norms", "tables"]).values())
    with offline(base, reserve(*adapters), enable_chunked_prefill=True, max_num_batched_tokens=32) as engine:
        kinds.assert_mixed_batch(engine, base, adapters, prompt=long_prompt(45))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("qwen2", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            "qwen2", {"tensor_parallel_size": 2, "fully_sharded_loras": True}, marks=pytest.mark.slow
        ),
        pytest.param("qwen2_tied", {"pipeline_parallel_size": 2}, marks=pytest.mark.releases(">=0.9")),
        # Each stage holds the embedding and the last norm, and only one calls each.
        pytest.param(
            "gemma2", {"pipeline_parallel_size": 2}, marks=[pytest.mark.releases(">=0.34"), pytest.mark.slow]
        ),
    ],
    ids=["tensor", "fully_sharded", "pipeline", "pipeline_with_idle_layers"],
)
@pytest.mark.two_workers
def test_two_workers_survive_a_refusal_and_match_peft(name, options):
    base = base_model(name)
    adapters = list(kinds.train_all(base, SHARDED).values())
    # Under pipeline parallelism only the second worker finds this fault.
    bad = adapters[0].renamed(r"layers\.1\.mlp\.up_proj", "layers.1.mlp.other_proj")
    # Spawned workers load the plugin themselves. Forked ones start much sooner.
    spawns = RELEASE.release >= (0, 35) and len(options) == 1 and "tensor_parallel_size" in options
    backend = {"distributed_executor_backend": "mp"} if IS_OLD else {}
    settings = reserve(*adapters) | ({} if spawns else FORK)
    if "pipeline_parallel_size" in options:  # 0.10 runs a pipeline only with its core in another process
        settings["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    with offline(base, settings, **options, **backend) as engine:
        with pytest.raises(EngineError, match=r"no-such-module.*layers\.1\.mlp\.other_proj"):
            engine.complete([bad])
        is_garbled = RELEASE.release < (0, 13) and "pipeline_parallel_size" in options  # on stock too
        kinds.assert_mixed_batch(engine, base, adapters, prompt_logprobs=None if is_garbled else 1)


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_the_gpu_lora_kernels_in_float16():
    base = base_model("qwen2")
    adapters = list(kinds.train_all(base, ["dora", "embedding_lora"]).values())
    with offline(base, reserve(*adapters) | TRITON, dtype="float16") as engine:
        for adapter, completion in zip(adapters, engine.complete(adapters, max_tokens=2), strict=True):
            assert_matches_peft(adapter, completion, HALF_TOLERANCE)


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_a_drafter_does_not_change_the_answers():
    base = base_model("qwen2")
    adapter = train(base, **kinds.KINDS["embedding_lora"])
    grown = train(base, vocabulary=VOCABULARY + 2, **kinds.KINDS["tables"])
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with offline(base, reserve(grown), speculative_config=speculation) as engine:
        assert_matches_peft(adapter, *engine.complete([adapter], [[5, 6, 7] * 4], max_tokens=6))
        with pytest.raises(EngineError, match=r"lora-compat:vocabulary.*speculative decoding"):
            engine.complete([grown])
