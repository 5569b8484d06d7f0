"""Drawn batches of every kind of adapter, compiled and replayed, with fewer slots than adapters."""

import random
import re

import pytest

from tests.support import in_engine, kinds
from tests.support.machine import GPU_DTYPE, reserve
from tests.support.models import base_model
from tests.support.offline import offline
from tests.support.oracle import assert_matches_base, assert_matches_peft

pytestmark = pytest.mark.skipif(not GPU_DTYPE, reason="needs a GPU")
UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        pytest.param("qwen3", {}, {}, id="native"),
        pytest.param("qwen2_tied", {}, {"specialize_active_lora": True}, id="tied"),
        pytest.param("llama", {}, {"model_impl": "transformers"}, id="transformers"),
        pytest.param("qwen3", {}, {"compilation_config": UNCOMPILED}, id="graphs_alone"),
        pytest.param(
            "qwen2",
            {"VLLM_USE_V2_MODEL_RUNNER": "0"},
            {},
            id="earlier_runner",
            marks=pytest.mark.releases("<0.34"),
        ),
    ],
)
def test_every_answer_matches_peft(name, settings, options):
    base, draw = base_model(name), random.Random(0)
    adapters = list(kinds.train_all(base).values())
    options = {"max_loras": 4, "max_cpu_loras": 8, "max_num_seqs": 16, "max_num_batched_tokens": 64} | options
    with offline(base, reserve(*adapters) | settings, **options) as engine:
        engine.run(in_engine.count_replays)
        for size in (1, 3, 40, 7, 1, 21, 2, 40):
            batch = draw.choices([*adapters, *[None] * 5], k=size)
            prompts = [[17, 300, *draw.choices(range(256), k=draw.randrange(8, 60))] for _ in batch]
            answers = engine.complete(batch, prompts, max_tokens=8, prompt_logprobs=1 if size % 2 else None)
            for adapter, answer in zip(batch, answers, strict=True):
                assert_matches_peft(adapter, answer) if adapter else assert_matches_base(base, answer)
        assert engine.run(in_engine.replays) > 50
        assert not re.search("could not check|are refused|unfused", engine.log())
