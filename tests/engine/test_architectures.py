"""Models that differ from the usual decoder in a way that matters to some kind of adapter."""

import pytest

from tests.support.adapters import ATTENTION, LINEAR, NORMS, TABLES, train
from tests.support.kinds import assert_mixed_batch
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import offline

FUSED = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
QK_NORMS = {"modules_to_save": [*NORMS, "q_norm", "k_norm"]}
WITH_TABLES = {"target_modules": [*ATTENTION, *TABLES]}
HAS_WINDOWS = "!=0.10.*"  # that release's CPU backend has no sliding windows


def case(name, *adapters, releases=">=0.5.4", **options):
    return pytest.param(
        name, adapters, options, marks=pytest.mark.releases(releases), id="-".join([name, *options])
    )


@pytest.mark.parametrize(
    ("name", "configs", "options"),
    [
        case("llama", WITH_TABLES, {"modules_to_save": [*TABLES, *NORMS]}),
        case("gemma2", WITH_TABLES, {"modules_to_save": [*TABLES, *NORMS]}, releases=f">=0.8,{HAS_WINDOWS}"),
        case(
            "phi3", {"target_modules": FUSED}, {"target_modules": FUSED, "use_dora": True}, releases=">=0.8"
        ),
        case("cohere", WITH_TABLES | {"modules_to_save": ["input_layernorm"]}, releases=">=0.35"),
        case("olmo2", {"modules_to_save": ["q_norm", "k_norm"]}, releases=">=0.35"),
        case(
            "phi", {"target_modules": ["fc1", "lm_head"], "bias": "all", "use_dora": True}, releases=">=0.35"
        ),
        case(
            "gpt_neox",
            {"target_modules": ["query_key_value"], "modules_to_save": ["embed_out"]},
            releases=">=0.35",
        ),
        case("qwen3", QK_NORMS, {"target_modules": LINEAR}),
        case("qwen3", QK_NORMS, model_impl="transformers", releases=">=0.11"),
        case(
            "gpt2",
            CONV1D | {"bias": "all"},
            CONV1D | {"use_dora": True, "modules_to_save": ["ln_1", "ln_f", "wpe"]},
            {
                "target_modules": ["c_attn", "wte"],
                "modules_to_save": ["attn.c_proj"],
                "init_lora_weights": "pissa",
            },
            releases=">=0.10",
        ),
    ],
)
def test_matches_peft(name, configs, options):
    base = base_model(name)
    adapters = [train(base, seed=seed, **config) for seed, config in enumerate(configs)]
    with offline(base, reserve(*adapters), **options) as engine:
        assert_mixed_batch(engine, base, adapters)


@pytest.mark.releases(">=0.11")  # before 0.18, PEFT left the embedding's scale off its factors
@pytest.mark.slow
@pytest.mark.parametrize(
    "implementation", ["auto", pytest.param("transformers", marks=pytest.mark.releases(">=0.35"))]
)
def test_gemma_3_with_262144_tokens(implementation):
    base = base_model("gemma3_large_vocabulary")
    factors, norms = (
        train(base, **WITH_TABLES),
        train(base, trainable_token_indices=[262_143, 45], **QK_NORMS),
    )
    settings = reserve("norms") | {
        "VLLM_LORA_COMPAT_DISABLE": "adapter-folder"
    }  # its tokenizer is far smaller
    with offline(base, settings, model_impl=implementation) as engine:
        assert_mixed_batch(engine, base, [factors, norms], prompt=[262_143, 45, 260_000, 7, 99])
