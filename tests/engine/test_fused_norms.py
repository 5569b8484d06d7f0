"""Saved norms that are gated, or whose weight a fused kernel reads."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import in_engine
from tests.support.adapters import train
from tests.support.kinds import assert_mixed_batch
from tests.support.machine import FOR_TRITON, FORK, TRITON, reserve
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import HALF_TOLERANCE

pytestmark = pytest.mark.releases(">=0.35")
NO_CACHE = {"enable_prefix_caching": False}


def shrunk(architecture):
    from tests.zoo import shrinking  # which needs transformers 5

    return shrinking.shrunk(architecture)


@pytest.mark.parametrize(
    ("architecture", "norms", "workers"),
    [
        ("Qwen3_5ForCausalLM", ["linear_attn.norm", "q_norm", "k_norm"], 1),
        pytest.param(
            "NemotronHForCausalLM", ["mixer.norm"], 2, marks=[pytest.mark.slow, pytest.mark.two_workers]
        ),
    ],
)
def test_gated_norms(architecture, norms, workers):
    base = shrunk(architecture)
    alone = train(base, target_modules=["q_proj"], modules_to_save=norms[:1], frozen="lora_")
    beside_factors = train(base, target_modules=["o_proj", "down_proj"], modules_to_save=norms, seed=1)
    before_saved = train(base, target_modules=["q_proj"], modules_to_save=[norms[0], "out_proj"], seed=2)
    with offline(
        base, reserve("norms", before_saved) | FORK, tensor_parallel_size=workers, **NO_CACHE
    ) as engine:
        assert_mixed_batch(engine, base, [alone, beside_factors, before_saved])


@pytest.mark.slow
def test_minimaxs_norms_of_queries_and_keys():
    base = shrunk("MiniMaxM2ForCausalLM")
    adapter = train(
        base, target_modules=["v_proj"], modules_to_save=["q_norm", "k_norm"], frozen="lora_", spread=4
    )
    with offline(base, reserve(adapter) | TRITON, **FOR_TRITON) as engine:
        assert_mixed_batch(engine, base, [adapter], HALF_TOLERANCE)


@pytest.mark.slow
def test_a_gated_norm_whose_base_weight_is_zero_is_refused():
    base = shrunk("NemotronHForCausalLM")
    weights = {key: each.clone() for key, each in load_file(base.path / "model.safetensors").items()}
    next(each for key, each in weights.items() if key.endswith("mixer.norm.weight"))[3] = torch.tensor(0.0)
    save_file(weights, base.path / "model.safetensors", {"format": "pt"})
    adapter = train(base, target_modules=["q_proj"], modules_to_save=["mixer.norm"])
    with offline(base, reserve("norms"), **NO_CACHE) as engine:
        with pytest.raises(EngineError, match=r"unsupported-layer.*mixer.norm: .*too near zero"):
            engine.run(in_engine.add, reference(adapter))
