"""Adapters on `kv_b_proj`, which latent attention folds into its own weights."""

import os

import pytest

from tests.support import in_engine, planting
from tests.support.adapters import train
from tests.support.kinds import assert_mixed_batch
from tests.support.machine import FORK, GPU_DTYPE, reserve
from tests.support.models import base_model
from tests.support.offline import EngineError, offline, planted, reference
from tests.support.oracle import assert_matches_base, assert_matches_peft

pytestmark = pytest.mark.releases(">=0.35")
LONG = [(7 * index) % 250 for index in range(70)]
SHORT_STEPS = {"max_num_batched_tokens": 48, "enable_chunked_prefill": True}
WITH_CACHE = os.getpid if GPU_DTYPE else planting.cache_latent_prompts


@pytest.fixture(scope="module")
def adapters():
    base = base_model("deepseek")
    return [
        train(base, target_modules=["kv_b_proj"]),
        train(base, target_modules="all-linear", use_dora=True, seed=1),
        train(base, target_modules=["kv_b_proj"], lora_bias=True, seed=2),
    ]


def assert_exact_over_a_cache(engine, adapters):
    """Short steps cut the prompts up, so one step has decoding rows, new tokens and cached ones."""
    batch = [adapters[0], None, *adapters[1:]]
    for shift in (0, 3):  # the second time, the prefix is cached
        prompts = [LONG[: 20 + 12 * index + shift] for index in range(len(batch))]
        for adapter, answer in zip(batch, engine.complete(batch, prompts, max_tokens=6), strict=True):
            if adapter:
                assert_matches_peft(adapter, answer)
            else:
                assert_matches_base(adapters[0].base, answer)


def test_it_is_exact_in_prompts_in_decoding_and_over_a_cached_prefix(adapters):
    with planted(WITH_CACHE, adapters[0].base, reserve("dora"), max_loras=3, **SHORT_STEPS) as engine:
        assert_mixed_batch(engine, adapters[0].base, adapters)
        assert_exact_over_a_cache(engine, adapters)
        assert engine.run(in_engine.cached_tokens, LONG[:20], reference(adapters[0])) == 16


@pytest.mark.slow
@pytest.mark.two_workers
def test_on_two_workers(adapters):
    settings = reserve("dora") | FORK
    with planted(WITH_CACHE, adapters[0].base, settings, tensor_parallel_size=2, **SHORT_STEPS) as engine:
        assert_exact_over_a_cache(engine, adapters)


def test_what_it_cannot_apply_is_refused_and_the_remedy_works(adapters):
    base = adapters[0].base
    saved = train(base, target_modules=["q_a_proj"], modules_to_save=["kv_b_proj"])
    activated = train(
        base, target_modules=["kv_b_proj"], alora_invocation_tokens=[120, 9], task_type="CAUSAL_LM"
    )
    with offline(base) as engine:
        for adapter in (saved, activated):
            with pytest.raises(EngineError, match=r"unsupported-layer.*kv_b_proj: .*VLLM_MLA_DISABLE=1"):
                engine.complete([adapter])
        assert_mixed_batch(engine, base, adapters[:1])
    with offline(base, reserve(saved, "dora") | {"VLLM_MLA_DISABLE": "1"}) as engine:
        assert_mixed_batch(engine, base, [saved, *adapters[:2]])
        engine.run(in_engine.add, reference(activated))


def test_without_its_patch_the_layer_is_refused(adapters):
    with offline(adapters[0].base, {"VLLM_LORA_COMPAT_DISABLE": "latent-attention"}) as engine:
        with pytest.raises(EngineError, match=r"unsupported-layer.*kv_b_proj: .*VLLM_MLA_DISABLE=1"):
            engine.complete(adapters[:1])
