"""`verify` against real servers."""

import math
import shlex
import sys

import numpy
import pytest
import soundfile

from tests.support.adapters import LANGUAGE, TABLES, train, train_classifier
from tests.support.command import launch, report, run
from tests.support.machine import RELEASE, STOCK, environment, flags
from tests.support.methods import as_mlx_lm, train_method
from tests.support.models import Base, base_model, make_tokenizer
from tests.support.oracle import TOLERANCE
from tests.support.server import API_SERVER, FORKED, RUN_TIME_LOADING, RequestFailed, serve

newest = pytest.mark.releases(">=0.35")
# As in cross-encoder/ms-marco-MiniLM-L6-v2. vLLM then answers with logits.
RERANKER = {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


def verdict(server, adapter, name=None):
    status, data = report("verify", adapter.path, "--url", server.url, "--model", name or adapter.name)
    assert status == (data.get("verdict") != "matches"), data
    return data["verdict"]


def encoder(folder, **config):
    model = base_model("bert_classifier").load(ignore_mismatched_sizes=True, num_labels=config["num_labels"])
    model.config.update(config)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Base(folder, "BertForSequenceClassification")


def tuned_encoder(base, labels, seed, headless_task=None):
    """Without labels it has no head, like a CrossEncoder's adapter."""
    task = "SEQ_CLS" if labels else headless_task
    return train(
        base, labels=labels, seed=seed, task_type=task, target_modules=["query", "value"], lora_alpha=32
    )


@newest
@pytest.mark.slow
def test_verify_on_a_bfloat16_stock_server_with_a_key(monkeypatch):
    base = base_model("qwen2")
    plain, partly = train(base), train(base, target_modules=["q_proj", "o_proj", *TABLES])
    dropped, weak = train(base, target_modules=TABLES), train(base, lora_alpha=0.01)
    key = {"VLLM_API_KEY": "secret"}
    adapters = [plain, partly, dropped, weak]
    with serve(base, static=adapters, settings=STOCK | key, command=FORKED, dtype="bfloat16") as server:
        assert (
            "Set VLLM_API_KEY"
            in report("verify", plain.path, "--url", server.url, "--model", "a")[1]["error"]
        )
        monkeypatch.setenv(*key.popitem())
        status, data = report("verify", plain.path, "--url", server.url, "--model", "typo")
        assert status == 2 and f"no model named typo. It has: base, {plain.name}" in data["error"]
        compiled = plain.renamed(r"^base_model\.model\.", r"\g<0>_orig_mod.")
        status, output = run("verify", compiled.path, "--url", server.url, "--model", plain.name)
        assert (
            status == 1 and "PEFT may itself misread this adapter. The plugin has removed _orig_mod" in output
        )
        assert [verdict(server, each) for each in adapters] == [
            "matches",
            "differs",
            "ignored",
            "cannot tell",
        ]


@newest
@pytest.mark.slow
@pytest.mark.parametrize("task", ["classify", "embed", "digits"])
def test_verify_on_classifiers_and_embeddings(task):
    base = base_model("llama")
    options = {} if task == "digits" else {"runner": "pooling", "convert": task}
    backbone = {"model_class": "LlamaModel", "task_type": "FEATURE_EXTRACTION"}
    ours, other = (
        train(base, seed=n, **backbone) if task == "embed" else train_classifier(base, 3, seed=n)
        for n in (1, 2)
    )
    with serve(base, settings=RUN_TIME_LOADING, command=FORKED, **options) as server:
        server.load(ours)
        assert [verdict(server, each, ours.name) for each in (ours, other)] == ["matches", "differs"]


@newest
@pytest.mark.slow
def test_verify_asks_for_embeddings_where_the_adapter_names_no_task():
    adapter = train(base_model("llama"), model_class="LlamaModel")
    with serve(adapter.base, static=[adapter], command=FORKED, runner="pooling", convert="embed") as server:
        line = ("verify", adapter.path, "--url", server.url, "--model", adapter.name)
        status, data = report(*line)
        assert (status, data.get("task")) == (0, "embed"), data
        status, data = report(*line, "--task", "text")
        assert status == 1 and "--task" in data["error"]


@newest
@pytest.mark.slow
def test_verify_on_a_server_whose_own_head_gives_nan(tmp_path):
    """vLLM leaves a head that the checkpoint lacks uninitialised. Here it is certain to hold NaN."""
    adapter = train_classifier(base_model("llama"), 3)
    model = adapter.base.load(adapter.model_class)
    model.score.weight.data.fill_(math.nan)
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with serve(Base(tmp_path, adapter.model_class), static=[adapter], command=FORKED) as server:
        with pytest.raises(RequestFailed, match="400"):
            server.classify()
        assert verdict(server, adapter) == "matches"


@newest
@pytest.mark.slow
def test_verify_starts_an_engine_of_its_own():
    status, data = launch(
        environment(), "verify", train(base_model("qwen2"), use_dora=True).path, "--", *flags()
    )
    assert (status, data["verdict"]) == (0, "matches")


@pytest.mark.releases("==0.6.5")
@pytest.mark.parametrize(
    ("settings", "expected"), [(STOCK, "ignored"), ({}, "matches")], ids=["stock", "plugin"]
)
def test_verify_sees_that_stock_ignores_a_qwen2_vl_adapter(settings, expected):
    adapter = train(base_model("qwen2_vl"), target_modules=LANGUAGE)
    options = {"static": [adapter], "settings": settings, "command": API_SERVER}
    with serve(adapter.base, "--disable-frontend-multiprocessing", **options) as server:
        assert verdict(server, adapter) == expected


@newest
@pytest.mark.parametrize(
    ("config", "dtype", "activations"),
    [
        (RERANKER, "bfloat16", {4: "identity", 0: "identity"}),
        pytest.param({"num_labels": 1}, "float32", {4: "softmax", 1: "sigmoid"}, marks=pytest.mark.slow),
        pytest.param(
            {"num_labels": 3, "problem_type": "multi_label_classification"},
            "bfloat16",
            {4: "sigmoid"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["reranker", "one label", "multi-label"],
)
def test_verify_tells_an_encoders_adapters_apart(tmp_path, config, dtype, activations):
    base = encoder(tmp_path, **config)
    ours, others = ([tuned_encoder(base, labels, seed) for labels in activations] for seed in (1, 2))
    with serve(base, static=ours, command=FORKED, dtype=dtype, max_model_len=128) as server:
        for adapter, other, activation in zip(ours, others, activations.values(), strict=True):
            status, data = report("verify", adapter.path, "--url", server.url, "--model", adapter.name)
            assert (status, data["task"], data["activation"]) == (0, "classify", activation), data
            assert verdict(server, other, adapter.name) == "differs"


@newest
@pytest.mark.slow
@pytest.mark.parametrize("task", ["classify", "digits"])
def test_verify_sees_swapped_labels_on_a_bfloat16_server(task):
    adapter = train_classifier(base_model("llama"), 2)
    swapped = adapter.with_tensors(
        lambda saved: {k: v.flip(0) if "score" in k else v for k, v in saved.items()}
    )
    options = (
        {"runner": "pooling", "convert": task} if task == "classify" else {"return_tokens_as_token_ids": None}
    )
    with serve(adapter.base, static=[adapter], command=FORKED, dtype="bfloat16", **options) as server:
        assert [verdict(server, each, adapter.name) for each in (adapter, swapped)] == ["matches", "differs"]


@newest
@pytest.mark.slow
def test_verify_starts_a_reranker_where_no_script_is_beside_the_interpreter(tmp_path, monkeypatch):
    base = encoder(tmp_path / "base", **RERANKER)
    adapter = tuned_encoder(base, labels=0, seed=1, headless_task="FEATURE_EXTRACTION")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    status, data = report("verify", adapter.path, "--", *flags(max_model_len=128))
    assert (status, data.get("task")) == (0, "classify"), data


@newest
@pytest.mark.slow
def test_verify_tells_an_audio_encoders_adapters_apart(tmp_path):
    base = base_model("glmasr")
    ours, other = (train(base, target_modules=r".*audio_tower.*(q_proj|v_proj|fc1)", seed=n) for n in (1, 2))
    stereo = numpy.random.default_rng(0).normal(0, 0.1, (88_200, 2))  # as long as this encoder takes
    soundfile.write(recording := tmp_path / "recording.flac", stereo, 44_100)
    with serve(base, static=[ours], command=FORKED) as server:
        where = ("--url", server.url, "--model", ours.name)
        # From 0.36.0, vLLM leaves out the padding of a shorter sound, which transformers attends to.
        for sound in (*[()] * (RELEASE.release < (0, 36)), ("--audio", recording)):
            status, data = report("verify", ours.path, *where, *sound)
            assert (status, data["task"]) == (0, "audio") and data["error"] < TOLERANCE, data
        assert report("verify", other.path, *where, *sound)[1]["verdict"] == "differs"


@newest
@pytest.mark.slow
def test_verify_on_other_methods_and_formats():
    base = base_model("qwen2")
    adapters = [train_method(base, case) for case in ("IA3", "LOKR", "PROMPT_TUNING")]
    adapters.append(as_mlx_lm(train(base), "lora"))
    with serve(base, static=adapters, command=FORKED) as server:
        assert [verdict(server, adapter) for adapter in adapters] == ["matches"] * len(adapters)
