"""The four failures that the project began with, each on the release where it was reported."""

import contextlib
import math
import time

import pytest
import torch

from tests.support import oracle
from tests.support.adapters import LANGUAGE, LINEAR, TABLES, WEIGHTS, train, train_classifier
from tests.support.machine import RELEASE, STOCK
from tests.support.models import base_model, make_tokenizer
from tests.support.oracle import assert_matches_base, assert_matches_peft
from tests.support.server import API_SERVER, RUN_TIME_LOADING, DidNotStart, RequestFailed, serve


@pytest.fixture(scope="module")
def extracted():
    """As mergekit writes it: factors for both tables, and no copy of them."""
    return train(base_model("qwen2"), target_modules=[*LINEAR, *TABLES]).without("base_layer")


def assert_stock_dies(adapter, message):
    with serve(adapter.base, static=[adapter], settings=STOCK) as server:
        for model in (adapter, None):
            with pytest.raises(RequestFailed):
                server.complete(model)
        deadline = time.monotonic() + 30  # the engine's process logs after the request has failed
        while message not in server.log() and time.monotonic() < deadline:
            time.sleep(0.2)
        assert message in server.log()


@pytest.mark.releases("==0.6.5")
def test_stock_dies_of_embedding_and_head_factors(extracted):
    assert_stock_dies(extracted, f"Loading lora {extracted.path} failed")


@pytest.mark.releases(">=0.35")
def test_stock_drops_embedding_and_head_factors(extracted):
    with serve(extracted.base, static=[extracted], settings=STOCK) as server:
        assert oracle.error(extracted.oracle, server.complete(extracted), extracted.base) > 0.1


def test_embedding_and_head_factors_are_served_and_a_bad_adapter_is_survived(extracted):
    bad = extracted.with_file(WEIGHTS, b"damaged")
    # These servers load at the first request. Later ones do not start with a bad adapter.
    loads_late = RELEASE.release < (0, 7)
    static = [extracted, bad] if loads_late else [extracted]
    with serve(extracted.base, static=static, settings={} if loads_late else RUN_TIME_LOADING) as server:
        with pytest.raises(
            RequestFailed, match=r"lora-compat:bad-file.*adapter_model\.safetensors"
        ) as refusal:
            server.complete(bad) if loads_late else server.load(bad)
        assert refusal.value.status == 400
        assert_matches_peft(extracted, server.complete(extracted))
        assert_matches_base(extracted.base, server.complete())


@pytest.fixture(scope="module")
def qwen2_5_vl():
    return train(base_model("qwen2_5_vl"), target_modules=LANGUAGE)


@pytest.mark.releases("==0.7.2")
def test_stock_cannot_import_qwen2_5_vl(qwen2_5_vl):
    with pytest.raises(DidNotStart, match="Qwen2_5_VLImageProcessor"), serve(qwen2_5_vl.base, settings=STOCK):
        pass


@pytest.mark.releases("==0.7.2")
def test_stock_refuses_the_qwen2_5_vl_mlp_once_it_can_import_it(qwen2_5_vl, tmp_path):
    launcher = tmp_path / "serve.py"
    launcher.write_text(
        "import runpy, transformers.models.qwen2_5_vl as package\n"
        "package.Qwen2_5_VLImageProcessor = __import__('transformers').Qwen2VLImageProcessor\n"
        "import vllm.model_executor.models.qwen2_5_vl as model, vllm\n"
        "name = 'Qwen2_5_VLForConditionalGeneration'\n"
        "vllm.ModelRegistry.register_model(name, getattr(model, name))\n"
        "runpy.run_module('vllm.entrypoints.openai.api_server', run_name='__main__')\n"
    )
    options = {
        "static": [qwen2_5_vl],
        "settings": STOCK,
        "command": (API_SERVER[0], str(launcher), "--model"),
    }
    with pytest.raises(DidNotStart, match=r"expected target modules.*gate_projup_proj"):
        with serve(qwen2_5_vl.base, "--disable-frontend-multiprocessing", **options):
            pass


@pytest.mark.releases("==0.7.2")
def test_the_qwen2_5_vl_mlp_is_served(qwen2_5_vl):
    new_names = qwen2_5_vl.renamed(r"model\.layers", "model.language_model.layers")
    with serve(qwen2_5_vl.base, static=[qwen2_5_vl, new_names]) as server:
        for adapter in (qwen2_5_vl, new_names):
            assert_matches_peft(adapter, server.describe_image(adapter))


@contextlib.contextmanager
def reported_qwen2_vl_server(settings):
    adapters = [train(base_model("qwen2_vl"), target_modules=LANGUAGE, seed=seed) for seed in (1, 2)]
    options = {"static": adapters, "settings": settings, "command": API_SERVER, "max_loras": 1}
    with serve(adapters[0].base, "--disable-frontend-multiprocessing", **options) as server:
        yield server, adapters


@pytest.mark.releases("==0.6.5")
def test_stock_answers_as_the_qwen2_vl_base_model():
    with reported_qwen2_vl_server(STOCK) as (server, adapters):
        for adapter in adapters:
            assert_matches_base(adapter.base, server.describe_image(adapter))


@pytest.mark.releases("==0.6.5")
def test_two_qwen2_vl_adapters_take_turns_in_one_slot():
    with reported_qwen2_vl_server({}) as (server, adapters):
        for adapter in adapters * 2:
            assert_matches_peft(adapter, server.describe_image(adapter))
        assert_matches_base(adapters[0].base, server.describe_image())


@pytest.fixture(scope="module")
def classifier():
    return train_classifier(base_model("llama"), labels=3)


@pytest.mark.releases("==0.5.4")
def test_stock_dies_of_a_score_head(classifier):
    assert_stock_dies(classifier, "score.weight is unsupported LoRA weight")


@pytest.mark.releases("==0.5.4")
def test_a_score_head_answers_with_its_digit(classifier):
    digits = make_tokenizer().convert_tokens_to_ids(["0", "1", "2"])
    with serve(classifier.base, static=[classifier]) as server:
        answer = server.complete(classifier, temperature=1.5, max_tokens=9)
        assert_matches_base(classifier.base, server.complete())
    (step,) = answer.logprobs
    oracle.assert_classifies_as_peft(
        classifier, [step[digit] for digit in digits], transform=oracle.log_softmax
    )
    assert answer.tokens == [max(digits, key=step.get)]


POOLING = ("--runner", "pooling", "--convert", "classify")


@pytest.mark.releases(">=0.35")
def test_stock_refuses_a_classifier(classifier):
    cause = "pre_classifier" if RELEASE.release < (0, 36) else "'score' has an incompatible weight shape"
    with pytest.raises(DidNotStart, match=cause):
        with serve(classifier.base, *POOLING, static=[classifier], settings=STOCK):
            pass


@pytest.mark.releases(">=0.35")
def test_a_classifying_server_gives_each_adapter_its_own_labels(classifier):
    wide, reward = (train_classifier(classifier.base, labels=labels) for labels in (12, 1))
    with serve(classifier.base, *POOLING, static=[classifier, wide, reward]) as server:
        for adapter in (classifier, wide):
            scores = [math.log(probability) for probability in server.classify(adapter)]
            oracle.assert_classifies_as_peft(adapter, scores, transform=oracle.log_softmax)
        assert "Raised --max-cpu-loras to 3" in server.log()
        assert "for 1 slot layers" in server.log()  # a closed deployment reserves the head and nothing else
        oracle.assert_classifies_as_peft(reward, server.classify(reward), transform=torch.sigmoid)
