"""Mixture-of-experts adapters in each layout, on the GPU's own kernels in Triton's interpreter."""

import pytest

from tests.support import in_engine
from tests.support.adapters import train
from tests.support.experts import EXPERTS, per_expert, swapped_axes, with_expert_axis
from tests.support.machine import FOR_TRITON, SMALL, TRITON
from tests.support.models import base_model
from tests.support.offline import fresh_process
from tests.support.oracle import HALF_TOLERANCE, assert_matches_peft

pytestmark = pytest.mark.releases(">=0.35")


@pytest.mark.parametrize("gate_and_up", ["apart", "as_one_weight"])
def test_every_layout_matches_peft(gate_and_up):
    base = base_model("qwen3_moe")
    stacked = train(base, target_modules=[], target_parameters=EXPERTS, lora_alpha=16)
    patterned = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 40}}
    down_alone = train(base, target_modules=[], target_parameters=EXPERTS[1:], seed=1, **patterned)
    adapters = [stacked, per_expert(stacked, 3), swapped_axes(stacked, 3), down_alone]
    adapters.append(with_expert_axis(stacked, 3, "tinker"))
    options = SMALL | FOR_TRITON
    with fresh_process(TRITON) as engine:
        if gate_and_up == "as_one_weight":
            engine.run(in_engine.declare_stacked_experts)
        engine.run(in_engine.start, str(base.path), options)
        for adapter, answer in zip(
            adapters, engine.complete(adapters, max_tokens=1, prompt_logprobs=1), strict=True
        ):
            assert_matches_peft(adapter, answer, HALF_TOLERANCE)
