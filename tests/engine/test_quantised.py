"""Adapters on a quantised base, against PEFT on its dequantised weights."""

from importlib.util import find_spec

import pytest

from tests.support import kinds
from tests.support.adapters import train
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import EngineError, offline
from tests.support.oracle import HALF_TOLERANCE, assert_matches_base, assert_matches_peft
from tests.support.quantise import quantised


@pytest.mark.releases(">=0.35")
@pytest.mark.parametrize(
    "method",
    [
        "awq",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gptq", "compressed-tensors", "fp8", "bitsandbytes")
        ),
    ],
)
def test_matches_peft_on_the_dequantised_weights(method):
    if method == "bitsandbytes" and not find_spec("vllm_bnb_plugin"):
        pytest.skip("needs vLLM's plugin for it, which `scripts/nox -s bitsandbytes` installs")
    packed, restored = quantised(base_model("qwen2"), method)
    adapters = list(kinds.train_all(restored, ["plain", "embedding_lora", "norms", "dora"]).values())
    with offline(
        packed, reserve(*adapters), dtype="float16", max_num_batched_tokens=64, max_model_len=64
    ) as engine:
        *tuned, untuned = engine.complete([*adapters, None], max_tokens=1, prompt_logprobs=1)
        with pytest.raises(EngineError, match=r"not-reproducible.*path_initial_model_for_weight_conversion"):
            engine.complete([train(restored, init_lora_weights="pissa")])
    assert_matches_base(restored, untuned, HALF_TOLERANCE)
    for adapter, answer in zip(adapters, tuned, strict=True):
        assert_matches_peft(adapter, answer, HALF_TOLERANCE)
