"""Each PEFT feature against PEFT, alone and sharing a batch, on one engine."""

import pytest

from tests.support import kinds
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import offline
from tests.support.oracle import assert_matches_base, assert_matches_peft


@pytest.fixture(scope="module", params=["qwen2", "qwen2_tied"])
def served(request):
    base = base_model(request.param)
    adapters = kinds.train_all(base)
    with offline(base, reserve("none", *adapters.values())) as engine:
        yield engine, base, adapters


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_matches_peft(served, kind):
    engine, _, adapters = served
    if kind not in adapters:
        pytest.skip("this release's PEFT cannot make it")
    assert_matches_peft(adapters[kind], *engine.complete([adapters[kind]], prompt_logprobs=2))


def test_all_kinds_and_the_base_model_share_batches_and_reuse_two_slots(served):
    engine, base, adapters = served
    kinds.assert_mixed_batch(engine, base, [*adapters.values(), *reversed(adapters.values())])


def test_the_base_model_is_unchanged_after_adapters(served):
    engine, base, adapters = served
    engine.complete([adapters["tables"], adapters["norms"]])
    assert_matches_base(base, *engine.complete([None], prompt_logprobs=2))


def test_logs_that_it_is_active_and_what_it_applied(served):
    engine, _, adapters = served
    repaired = adapters["embedding_lora"].renamed(r"^base_model\.model\.", r"\g<0>_orig_mod.")
    assert_matches_peft(repaired, *engine.complete([repaired]))
    assert engine.log().count("is active on vLLM") == 1
    (line,) = (line for line in engine.log().splitlines() if f"'{repaired.name}'" in line)
    assert "1 embedding" in line and "1 output head" in line and "removed _orig_mod" in line
