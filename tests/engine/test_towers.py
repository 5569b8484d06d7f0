"""Vision towers and connectors."""

import pytest

from tests.support.adapters import LANGUAGE, NORMS, TABLES, TOWER, train
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import EngineError, offline
from tests.support.oracle import assert_matches_base, assert_matches_peft


@pytest.fixture(params=["qwen2_vl", "qwen2_5_vl"])
def base(request):
    return base_model(request.param)


@pytest.mark.releases(">=0.14")
def test_one_image_under_several_tower_adapters(base):
    adapters = [
        train(base, target_modules=TOWER),
        train(base, target_modules=f"{TOWER}|{LANGUAGE}", use_dora=True, seed=1),
        train(base, target_modules=LANGUAGE, modules_to_save=["merger", "norm1"], seed=2),
    ]
    with offline(base, reserve(*adapters)) as engine:
        batch = [*adapters, None]
        together = engine.complete(batch, [None] * len(batch))
        in_turn = [engine.complete([adapter], [None])[0] for adapter in batch]
    for answers in (together, in_turn):
        for adapter, answer in zip(adapters, answers, strict=False):
            assert_matches_peft(adapter, answer)
        assert_matches_base(base, answers[-1])


def test_with_towers_off_only_a_trained_tower_is_refused(base):
    trained = train(base, target_modules=f"{TOWER}|{LANGUAGE}")
    served = [
        train(base, target_modules=f"{TOWER}|{LANGUAGE}", frozen="visual"),
        train(base, target_modules=f"{LANGUAGE}|.*({'|'.join(TABLES)})", modules_to_save=NORMS[:1], seed=1),
    ]
    remedy = r"tower added to VLLM_LORA_COMPAT_RESERVE|vLLM 0\.14\.0 or later.*VLLM_LORA_COMPAT_MODE=partial"
    with offline(base, reserve(*served)) as engine:
        with pytest.raises(EngineError, match=rf"visual\..*({remedy})"):
            engine.complete([trained], [None])
        for adapter, answer in zip(served, engine.complete(served, [None] * 2), strict=True):
            assert_matches_peft(adapter, answer)


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_changes_to_tower_layers_that_the_model_stops_short_of_are_served():
    from tests.zoo.judging import EXACT, judge  # which needs transformers 5

    assert judge("LlavaForConditionalGeneration") == ("image", [EXACT] * 3)
