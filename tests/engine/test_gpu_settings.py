"""Adapters beside the settings and model classes that only a GPU has. A CPU runs the few that it can."""

import random

import pytest

from tests.support import kinds
from tests.support.adapters import LANGUAGE, TOWER, train
from tests.support.machine import GPU_DTYPE, reserve
from tests.support.models import base_model
from tests.support.offline import offline
from tests.support.oracle import TOLERANCE, error, untuned

pytestmark = [pytest.mark.slow, pytest.mark.releases(">=0.35")]
needs_a_gpu = pytest.mark.skipif(not GPU_DTYPE, reason="needs a GPU")

KINDS = ["plain", "dora", "pissa", "norms", "tables", "embedding_lora", "linear_layers", "lora_bias"]
FUSIONS = {
    "pass_config": {"fuse_norm_quant": True, "fuse_act_quant": True, "enable_qk_norm_rope_fusion": True},
    "custom_ops": ["+rms_norm", "+silu_and_mul", "+quant_fp8", "+rotary_embedding"],
}
DRAFTS = {"num_speculative_tokens": 3}
SETTINGS = {
    "eager": ({}, {"enforce_eager": True}),
    "compiled": ({}, {}),
    "vLLM's kernels": ({"VLLM_LORA_COMPAT_DISABLE": "lora-kernels"}, {}),
    "offloading": ({}, {"cpu_offload_gb": 1}),
    "prefetching": ({}, {"offload_group_size": 2, "offload_num_in_group": 1}),
    "two streams": ({"VLLM_LORA_ENABLE_DUAL_STREAM": "1"}, {}),
    "breakable graphs": ({"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}, {}),
    "batch invariance": ({"VLLM_BATCH_INVARIANT": "1"}, {}),
    "fusions": ({}, {"compilation_config": FUSIONS}),
    "FP8": ({}, {"quantization": "fp8"}),
    "FP8 with fusions": ({}, {"quantization": "fp8", "compilation_config": FUSIONS}),
    "n-grams": ({}, {"speculative_config": DRAFTS | {"method": "ngram", "prompt_lookup_max": 3}}),
    "draft model": ({}, {"speculative_config": DRAFTS | {"method": "draft_model"}}),
}
FAMILIES = [
    "Gemma3ForConditionalGeneration",
    "Gemma4ForConditionalGeneration",
    "Glm4MoeForCausalLM",
    "GptOssForCausalLM",
    "Lfm2ForCausalLM",
    "MiniMaxM2ForCausalLM",
    "Mistral3ForConditionalGeneration",
    "NemotronHForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
]


def on_a_gpu_but_for(cases, exception):
    return [pytest.param(case, marks=[] if case == exception else needs_a_gpu) for case in cases]


def text_prompts(count):
    """Each repeats itself, so that n-gram speculation has something to propose."""
    draw = random.Random(0)
    return [[17, 300, *draw.choices(range(256), k=20)] * 2 for _ in range(count)]


def assert_close_to_peft(engine, base, adapters, prompts, **sampling):
    """Rounding grows with the model and with quantisation, so the base request's own error is the scale."""
    untouched, *answers = engine.complete([None, *adapters], prompts, **sampling)
    rounding = max(error(untuned(base), untouched, base), TOLERANCE / 4)
    effects = [error(untuned(base), answer, base) for answer in answers]
    assert rounding < max(effects) / 4
    for adapter, answer, effect in zip(adapters, answers, effects, strict=True):
        assert error(adapter.oracle, answer, base) < min(max(4 * rounding, effect / 8), effect / 2)


@pytest.mark.parametrize("name", on_a_gpu_but_for(SETTINGS, "eager"))
def test_eight_kinds_of_adapter(name):
    base, (settings, options) = base_model("qwen3_deep"), SETTINGS[name]
    # PiSSA's residual cannot be derived from weights that are quantised as they load.
    adapters = kinds.train_all(base, [kind for kind in KINDS if kind != "pissa" or "FP8" not in name])
    if name == "draft model":
        options = {"speculative_config": options["speculative_config"] | {"model": str(base.path)}}
    settings = reserve("all", adapters["linear_layers"]) | settings
    with offline(base, settings, max_loras=4, max_cpu_loras=16, **options) as engine:
        prompts = text_prompts(len(adapters) + 1)
        assert_close_to_peft(engine, base, list(adapters.values()), prompts, max_tokens=8, prompt_logprobs=1)


@pytest.mark.parametrize("architecture", on_a_gpu_but_for(FAMILIES, "Qwen3_5ForCausalLM"))
def test_the_class_that_vllm_picks_for_a_family(architecture):
    from tests.zoo import judging, shrinking

    base = shrinking.shrunk(architecture)
    adapters = judging.three_adapters(base, {})
    options = (
        {"limit_mm_per_prompt": {"image": 0, "video": 0, "audio": 0}} if "Conditional" in architecture else {}
    )
    with offline(base, reserve(*adapters), max_loras=3, **options) as engine:
        assert_close_to_peft(engine, base, adapters, text_prompts(4), max_tokens=8, prompt_logprobs=1)


@needs_a_gpu
def test_a_compiled_tower():
    base = base_model("qwen2_5_vl")
    adapters = [
        train(base, target_modules=f"{LANGUAGE}|{TOWER}", seed=1),
        train(base, target_modules=TOWER, use_dora=True, seed=2),
    ]
    with offline(base, reserve(*adapters), compilation_config={"compile_mm_encoder": True}) as engine:
        assert_close_to_peft(engine, base, adapters, [None] * 3)


@needs_a_gpu
def test_wide_layers_give_one_answer_every_time():
    """A missing wait between the kernels' two streams would show here, as would atomic sums."""
    base, draw = base_model("qwen3_wide"), random.Random(0)
    adapters = [train(base, r=16, lora_alpha=16, seed=seed, spread=0.5) for seed in range(4)]
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 2**28}
    with offline(base, max_loras=4, enable_prefix_caching=False, **sizes) as engine:
        assert_close_to_peft(engine, base, adapters, text_prompts(5))
        for size in (1, 13, 60, 200):
            batch = draw.choices([*adapters, None], k=size)
            prompts = [draw.choices(range(256), k=draw.randrange(4, 24)) for _ in batch]
            runs = [engine.complete(batch, prompts, max_tokens=6) for _ in range(5)]
            assert all(run == runs[0] for run in runs)
