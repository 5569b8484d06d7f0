"""The model under vLLM's own torch.compile integration, with its cache."""

import pytest

from tests.support import in_engine, kinds
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import offline

pytestmark = pytest.mark.releases(">=0.35")


def test_a_warm_cache_does_not_bring_back_a_graph_without_the_slot_layers(tmp_path):
    base = base_model("qwen3")
    adapters = kinds.train_all(base, ["plain", "embedding_lora", "dora", "norms", "tables", "linear_layers"])
    options = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
    keys = []
    for served in ([adapters["plain"]], list(adapters.values())):
        with offline(
            base, reserve("none", *served) | {"VLLM_CACHE_ROOT": str(tmp_path)}, **options
        ) as engine:
            kinds.assert_mixed_batch(engine, base, served)
            keys.append(engine.run(in_engine.cache_key))
            assert "torch.compile took" in engine.log()
            assert ("for 0 slot layers" in engine.log()) == (len(served) == 1)
    assert keys[0]["layout"] != keys[1]["layout"]
