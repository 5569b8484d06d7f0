"""The model under vLLM's own torch.compile integration, with its cache and the GPU's LoRA kernels."""

import re

import pytest

from tests.support import in_engine, kinds
from tests.support.machine import FOR_TRITON, SMALL, TRITON, reserve
from tests.support.models import base_model
from tests.support.offline import fresh_process
from tests.support.oracle import HALF_TOLERANCE, assert_matches_peft

pytestmark = pytest.mark.releases(">=0.35")
OPTIONS = SMALL | FOR_TRITON | {"enforce_eager": False}


def test_a_warm_cache_does_not_bring_back_a_graph_without_the_slot_layers(tmp_path):
    base = base_model("qwen3")
    plain, *others = kinds.train_all(base, ["plain", "embedding_lora", "dora", "norms", "tables"]).values()
    for served in ([plain], others):
        with fresh_process(reserve("none", *served) | TRITON | {"VLLM_CACHE_ROOT": str(tmp_path)}) as engine:
            engine.run(in_engine.allow_compiling)
            engine.run(in_engine.start, str(base.path), OPTIONS)
            for adapter, answer in zip(served, engine.complete(served, max_tokens=2), strict=True):
                assert_matches_peft(adapter, answer, HALF_TOLERANCE)
            assert "saved AOT compiled function" in engine.log()
            assert not re.search("Directly load|load failure", engine.log())  # either means a cache hit
            assert ("for 0 slot layers" in engine.log()) == (served == [plain])
