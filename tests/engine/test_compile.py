"""The path that GPUs take: vLLM's piecewise compiler, its cache, and graphs that are padded and replayed."""

import functools
import re

import pytest

from tests.support import in_engine, kinds, planting
from tests.support.adapters import LANGUAGE, NORMS, TABLES, train, train_classifier
from tests.support.compiling import compiled
from tests.support.experts import EXPERTS
from tests.support.machine import GPU_DTYPE, reserve
from tests.support.methods import train_method
from tests.support.models import VOCABULARY, base_model, make_tokenizer
from tests.support.offline import EngineError
from tests.support.oracle import HALF_TOLERANCE, PROMPT, assert_matches_base, assert_matches_peft, logits

pytestmark = pytest.mark.releases(">=0.26" if GPU_DTYPE else ">=0.35")
TEXT_ONLY = {"limit_mm_per_prompt": {"image": 0, "video": 0}}
NO_CHECK = {"VLLM_LORA_COMPAT_DISABLE": "self-check"}


def every_kind(base, **options):
    """Between them, the two need each slot layer that runs in a graph."""
    attention = r".*layers\.\d+\.self_attn\.(q|o)_proj"
    saved = [*TABLES, *NORMS[:2], "q_norm", "layers.0.mlp.down_proj"]
    return [
        train(base, target_modules=f"{attention}|.*({'|'.join(TABLES)})", use_dora=True),
        train(base, target_modules=attention, modules_to_save=saved, seed=1, **options),
    ]


def assert_exact(engine, base, *batches):
    """Three prompts of five tokens are padded to 16 rows, and their decoding to 4."""
    for batch in batches:
        answers = engine.complete(batch, [PROMPT[:5]] * len(batch), max_tokens=2, prompt_logprobs=1)
        for adapter, answer in zip(batch, answers, strict=True):
            if adapter:
                assert_matches_peft(adapter, answer, HALF_TOLERANCE)
            else:
                assert_matches_base(base, answer, HALF_TOLERANCE)


def checked(engine):
    """The kinds that work, and all of them."""
    assert "could not check" not in engine.log()
    return tuple(map(int, re.findall(r"Self-check: (\d+) of (\d+) .*replayed", engine.log())[0]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("qwen3_shallow", {}, id="native"),
        pytest.param(
            "qwen3_shallow", {"model_impl": "transformers"}, id="transformers", marks=pytest.mark.slow
        ),
        pytest.param("qwen2_5_vl", {}, id="multimodal", marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_slot_layer_is_exact_when_replayed(name, options, tmp_path):
    base = base_model(name)
    first, second = every_kind(base)
    rows = train(base, target_modules=LANGUAGE, trainable_token_indices=[17, 45], seed=2)
    with compiled(base, reserve(first, second, rows), tmp_path, **options) as engine:
        assert_exact(engine, base, [first, None, second], [None], [rows, first])
        assert engine.run(in_engine.replays) > 0
        working, every = checked(engine)
        assert every - working == (3 if name == "qwen2_5_vl" else 0)  # its embedding is outside the step


@pytest.mark.slow
def test_added_tokens_and_a_classifier_when_replayed(tmp_path):
    base = base_model("llama")
    grown, classifier = (
        train(base, vocabulary=VOCABULARY + 70, modules_to_save=TABLES),
        train_classifier(base, 3),
    )
    with compiled(base, reserve(grown), tmp_path, tokenizer=str(grown.path)) as engine:
        assert_exact(engine, base, [None, grown, None])
        (step,) = engine.complete([classifier, None])[0].logprobs
        assert len(set(checked(engine))) == 1
    scores = [step[digit] for digit in make_tokenizer().convert_tokens_to_ids(list("012"))]
    assert scores == pytest.approx(logits(classifier.oracle).log_softmax(0).tolist(), abs=HALF_TOLERANCE)


@pytest.mark.slow
def test_scaled_inputs_virtual_tokens_and_an_invocation_when_replayed(tmp_path):
    base = base_model("qwen3_shallow")
    scaled, virtual = train_method(base, "IA3"), train_method(base, "P_TUNING")
    activated = train(base, task_type="CAUSAL_LM", alora_invocation_tokens=PROMPT[2:4])
    with compiled(base, reserve("none", scaled, virtual), tmp_path) as engine:
        assert_exact(engine, base, [scaled, None, activated], [virtual, None, activated])
        assert engine.run(in_engine.replays) > 0 and len(set(checked(engine))) == 1


@pytest.mark.slow
def test_experts_beside_slot_layers_when_replayed(tmp_path):
    base = base_model("qwen3_moe")
    experts = train(base, target_modules=[], target_parameters=EXPERTS, lora_alpha=40)
    dora = train(base, target_modules=["o_proj"], use_dora=True, modules_to_save=NORMS, seed=1)
    with compiled(base, reserve(dora), tmp_path) as engine:
        assert_exact(engine, base, [experts, None, dora])
        assert engine.run(in_engine.replays) > 0


@pytest.mark.slow
def test_a_python_branch_and_a_rebound_buffer_are_wrong_and_the_self_check_refuses_them(tmp_path):
    base = base_model("qwen3_shallow")
    *broken, sound = kinds.train_all(base, ["dora", "norms", "embedding_lora"]).values()
    with compiled(base, reserve(*broken) | NO_CHECK, tmp_path, planting.branch_and_rebind) as engine:
        for adapter in broken:
            with pytest.raises(AssertionError):
                assert_exact(engine, base, [adapter])
    with compiled(base, reserve(*broken), tmp_path, planting.branch_and_rebind) as engine:
        for adapter, way in zip(broken, ("compiled", "replayed"), strict=True):
            with pytest.raises(EngineError, match=f"unsupported-layer.*no effect when the model is {way}"):
                engine.complete([adapter])
        assert_exact(engine, base, [sound, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_shallow", {}), ("qwen2_5_vl", TEXT_ONLY)], ids=["text", "vision"]
)
def test_a_restart_with_other_adapters_gets_no_graph_without_their_layers(name, options, tmp_path):
    base = base_model(name)
    plain, dora = (train(base, target_modules=LANGUAGE, use_dora=is_dora) for is_dora in (False, True))
    for adapter, is_cached in ((plain, False), (dora, False), (dora, True)):
        with compiled(base, {}, tmp_path, static=[adapter], **options) as engine:
            assert_exact(engine, base, [adapter, None])
            assert ("Directly load" in engine.log()) == is_cached
            assert "Self-check" in engine.log() and "refused" not in engine.log()


@pytest.mark.slow
def test_the_self_check_catches_a_stale_cache(tmp_path):
    base = base_model("qwen2_5_vl")
    plain, dora = (train(base, target_modules=LANGUAGE, use_dora=is_dora) for is_dora in (False, True))
    options = {"habit": planting.leave_the_cache_unmarked, **TEXT_ONLY}
    with compiled(base, {}, tmp_path, static=[plain], **options):
        pass
    with compiled(base, {}, tmp_path, static=[dora], **options) as engine:
        assert "Directly load" in engine.log()
        with pytest.raises(EngineError, match=r"no effect when the model is compiled.*DISABLE_COMPILE_CACHE"):
            engine.complete([dora])
        assert_exact(engine, base, [plain, None])
    remedy = {"VLLM_DISABLE_COMPILE_CACHE": "1"}
    with compiled(base, remedy, tmp_path, static=[dora], **options) as engine:
        assert_exact(engine, base, [dora, None])


@pytest.mark.slow
def test_a_layer_that_is_compiled_with_the_wrong_sign_or_to_nan_is_refused(tmp_path):
    base = base_model("qwen3_shallow")
    *broken, sound = kinds.train_all(base, ["dora", "norms", "embedding_lora"]).values()
    with compiled(base, reserve(*broken), tmp_path, planting.flip_and_spoil_when_compiled) as engine:
        for adapter, fault in zip(broken, ("has another effect", "not finite"), strict=True):
            with pytest.raises(EngineError, match=f"unsupported-layer.*{fault} when the model is compiled"):
                engine.complete([adapter])
        assert_exact(engine, base, [sound, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    "habit",
    [planting.fail_when_checked, functools.partial(planting.lose, "self-check")],
    ids=["fails", "is dropped"],
)
def test_without_the_self_check_only_plain_lora_is_served(habit, tmp_path):
    base = base_model("qwen3_shallow")
    dora = train(base, use_dora=True)
    with compiled(base, reserve("none", dora), tmp_path, habit) as engine:
        with pytest.raises(
            EngineError, match=r"unsupported-layer.*self-check could not run.*--enforce-eager"
        ):
            engine.complete([dora])
        assert_exact(engine, base, [train(base), None])


@pytest.mark.slow
def test_an_engine_that_requires_the_plugin_does_not_start_if_the_self_check_fails(tmp_path):
    settings = reserve("none", "norms") | {"VLLM_LORA_COMPAT_REQUIRE": "1"}
    with pytest.raises(EngineError, match=r"self-check.*Stopping, because VLLM_LORA_COMPAT_REQUIRE is set"):
        with compiled(base_model("qwen3_shallow"), settings, tmp_path, planting.fail_when_checked):
            pass
