"""Models as other platforms leave them: inside a runner, with layers of another make."""

import pytest

from tests.support import in_engine, kinds, platforms
from tests.support.machine import SMALL, reserve
from tests.support.models import base_model
from tests.support.offline import EngineError, fresh_process, offline

KINDS = ["plain", "embedding_lora", "dora", "norms", "tables", "pissa", "bias", "shrunk_tables"]


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def adapters(base):
    return kinds.train_all(base, KINDS)


def test_a_model_inside_a_runner_with_linear_layers_that_vllm_cannot_wrap(base, adapters):
    with fresh_process(reserve(*adapters.values())) as engine:
        engine.run(platforms.put_in_a_runner, "down_proj")
        engine.run(in_engine.start, str(base.path), SMALL)
        kinds.assert_mixed_batch(engine, base, list(adapters.values()))


def test_layers_that_are_substituted_after_start_up(base, adapters):
    with offline(base, reserve(*adapters.values())) as engine:
        engine.run(platforms.substitute_base_layers, ("o_proj", "down_proj", "gate_up_proj"))
        engine.run(platforms.replace_module, "model.norm")
        with pytest.raises(EngineError, match=r"unsupported-layer.*model\.norm: the platform replaced"):
            engine.complete([adapters["norms"]])
        kinds.assert_mixed_batch(engine, base, [adapters[kind] for kind in KINDS if kind != "norms"])


@pytest.mark.releases(">=0.35")
def test_a_model_that_cannot_be_described_is_left_to_vllm_unless_the_plugin_is_required(base, adapters):
    with fresh_process() as engine:
        engine.run(platforms.add_a_linear_layer_without_sizes)
        engine.run(in_engine.start, str(base.path), SMALL)
        kinds.assert_mixed_batch(engine, base, [adapters["plain"]], prompt_logprobs=None)
        assert "cannot read this model" in engine.log()
    with fresh_process({"VLLM_LORA_COMPAT_REQUIRE": "1"}) as engine:
        engine.run(platforms.add_a_linear_layer_without_sizes)
        with pytest.raises(EngineError, match="output_size"):
            engine.run(in_engine.start, str(base.path), SMALL)


@pytest.mark.releases(">=0.9")  # when platforms gained a way to say so
def test_a_platform_that_cannot_update_in_place(base, adapters):
    with fresh_process(reserve(*adapters.values())) as engine:
        engine.run(platforms.forbid_updates_in_place)
        engine.run(in_engine.start, str(base.path), SMALL)
        kinds.assert_mixed_batch(engine, base, list(adapters.values()))
