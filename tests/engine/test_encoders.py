"""Encoders, which run once for each adapter in a batch."""

import numpy
import pytest
import torch
import transformers

from tests.support import in_engine, planting
from tests.support.adapters import LANGUAGE, TOWER, train
from tests.support.machine import FORK, reserve
from tests.support.models import IMAGE_START, base_model
from tests.support.offline import EngineError, offline, planted, reference
from tests.support.oracle import EFFECT, PROMPT, TOLERANCE, assert_matches_base, assert_matches_peft, untuned

RATE = 16000
SOUND = numpy.random.default_rng(0).normal(0, 0.1, RATE).astype("float32")


@pytest.mark.releases(">=0.34")
def test_one_sound_under_several_adapters_of_an_encoder_and_decoder():
    base = base_model("whisper")
    adapters = [
        train(base, target_modules=["q_proj", "v_proj"]),
        None,
        train(base, target_modules=r".*encoder_attn\.[kv]_proj", seed=1),
        train(base, target_modules=["k_proj", "fc1"], use_dora=True, modules_to_save=["layer_norm"], seed=2),
    ]
    prompt = {"prompt_token_ids": [IMAGE_START, *PROMPT], "multi_modal_data": {"audio": (SOUND, RATE)}}
    sampling = {"temperature": 0, "max_tokens": 2, "ignore_eos": True, "logprobs": 5}
    with offline(base, reserve(adapters[-1]), max_loras=3, max_model_len=32) as engine:
        answers = engine.run(in_engine.generate, [prompt] * 4, list(map(reference, adapters)), sampling)
    heard = transformers.AutoFeatureExtractor.from_pretrained(base.path)(
        SOUND, sampling_rate=RATE, return_tensors="pt"
    )

    @torch.no_grad()
    def gap(model, tokens, steps):
        ids = torch.tensor([prompt["prompt_token_ids"] + tokens[:-1]])
        rows = model(**heard, decoder_input_ids=ids).logits[0, -len(steps) :].log_softmax(-1)
        return max(
            abs(row[token] - value)
            for row, step in zip(rows, steps, strict=True)
            for token, value in step.items()
        )

    for adapter, answer in zip(adapters, answers, strict=True):
        assert gap(adapter.oracle if adapter else untuned(base), *answer) < TOLERANCE
        assert adapter is None or gap(untuned(base), *answer) > EFFECT * TOLERANCE


@pytest.mark.slow
@pytest.mark.releases(">=0.19")
def test_without_the_probe_what_sees_the_encoders_rows_is_refused():
    base = base_model("whisper")
    with offline(base, {"VLLM_LORA_COMPAT_DISABLE": "probe"}, max_model_len=32) as engine:
        for modules in (r".*\.encoder\..*q_proj", r".*encoder_attn\.v_proj"):
            with pytest.raises(EngineError, match=r"lora-compat:tower.*sees the encoder's rows"):
                engine.run(in_engine.add, reference(train(base, target_modules=modules)))
        engine.run(in_engine.add, reference(train(base, target_modules=r".*decoder.*q_proj")))


@pytest.mark.slow
@pytest.mark.releases(">=0.34")
def test_an_encoder_that_calls_the_embedding_gets_each_adapters_own():
    base = base_model("qwen2_vl")
    adapter = train(base, target_modules=["embed_tokens"])
    with planted(planting.embed_in_the_encoder, base) as engine:
        tuned, plain = engine.complete([adapter, None], [None, None])
        (again,) = engine.complete([None], [None])

    def marked(model):
        """As the planted encoder does it."""
        inner = next(module for module in model.modules() if hasattr(module, "merger"))
        mark = model.get_input_embeddings()(torch.tensor([17]))
        return inner.merger.register_forward_hook(lambda _module, _inputs, output: output + mark)

    with marked(adapter.oracle), marked(untuned(base)):
        assert_matches_peft(adapter, tuned)
        assert_matches_base(base, plain)
        assert_matches_base(base, again)


@pytest.mark.slow
@pytest.mark.releases(">=0.15")
def test_a_tower_adapter_at_start_up_when_no_image_is_allowed():
    base = base_model("qwen2_vl")
    adapter = train(base, target_modules=f"{TOWER}|{LANGUAGE}")
    with offline(base, reserve(adapter), limit_mm_per_prompt={"image": 0, "video": 0}) as engine:
        tuned, plain = engine.complete([adapter, None])
        assert "not used, because" in engine.log()
    assert_matches_peft(adapter, tuned)
    assert_matches_base(base, plain)


@pytest.mark.slow
@pytest.mark.releases(">=0.34")
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.two_workers
def test_a_tower_on_two_workers(split):
    base = base_model("qwen2_5_vl")
    adapter = train(base, target_modules=TOWER)
    settings = reserve(adapter) | FORK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with offline(base, settings, **{split: 2}) as engine:
        tuned, plain = engine.complete([adapter, None], [None, None])
    assert_matches_peft(adapter, tuned)
    assert_matches_base(base, plain)
