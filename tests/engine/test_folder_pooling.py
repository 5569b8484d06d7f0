"""An adapter's own labels, activation and pooling, against transformers and sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from tests.support.adapters import Adapter, train, train_classifier
from tests.support.command import report
from tests.support.models import base_model
from tests.support.oracle import PROMPT, TOLERANCE, logits
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve

pytestmark = [pytest.mark.releases(">=0.32"), pytest.mark.slow]
TEXTS = ["A short one.", "And another, which is rather longer than the first of the two."]


def test_its_labels_and_activation():
    base, labels = base_model("llama_classifier"), ["billing", "outage", "other"]
    trained, functions = train_classifier(base, 3), {}
    for problem, function in (
        ("multi_label_classification", torch.sigmoid),
        ("regression", torch.clone),
        (None, lambda scores: scores.softmax(-1)),
    ):
        config = {"problem_type": problem, "id2label": dict(enumerate(labels))}
        functions[trained.with_file("config.json", json.dumps(config).encode())] = function
    with serve(base, static=list(functions), command=FORKED, runner="pooling") as server:

        def classify(name, **options):
            return server.call("/classify", model=name, input=PROMPT, **options)["data"][0]

        scores, before = logits(trained.oracle), classify("base")
        with ThreadPoolExecutor() as pool:
            after, *found = pool.map(classify, ["base", *(adapter.name for adapter in functions)])
        for (adapter, function), answer in zip(functions.items(), found, strict=True):
            assert answer["probs"] == pytest.approx(function(scores).tolist(), abs=TOLERANCE)
            assert answer["label"] == labels[scores.argmax()]
            raw = classify(adapter.name, use_activation=False)["probs"]
            assert raw == pytest.approx(scores.tolist(), abs=TOLERANCE)
    assert after["label"].startswith("LABEL_") and after["probs"] == pytest.approx(before["probs"], abs=1e-5)


def test_a_cross_encoders_activation():
    base = base_model("bert_classifier")
    adapter = train(base, target_modules=["query", "value"])
    saved = {"activation_fn": "torch.nn.modules.activation.Tanh"}
    adapter = adapter.with_file("config_sentence_transformers.json", json.dumps(saved).encode())
    with serve(base, static=[adapter], settings=RUN_TIME_LOADING, command=FORKED, runner="pooling") as server:
        found = server.call("/classify", model=adapter.name, input=PROMPT)["data"][0]["probs"]
        assert found == pytest.approx(logits(adapter.oracle).tanh().tolist(), abs=TOLERANCE)
        with pytest.raises(RequestFailed, match=r"400.*side-file.*os\.system"):
            server.load(
                adapter.with_file("config_sentence_transformers.json", b'{"activation_fn": "os.system"}')
            )


def saved_by_the_library(base, path, pooling, *later, longest=None, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

    torch.manual_seed(0)
    model = SentenceTransformer(
        modules=[Transformer(str(base.path), max_seq_length=longest), pooling, *later], **settings
    )
    model.add_adapter(
        peft.LoraConfig(target_modules=["query", "value"], lora_alpha=32, init_lora_weights=False)
    )
    model.save(str(path), create_model_card=False)
    return Adapter(base, path, 0, path), SentenceTransformer(str(path))


def test_sentence_transformers_modules(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    base = base_model("bert")
    width, prompted = (
        base.load().config.hidden_size,
        {"prompts": {"q": "query: "}, "default_prompt_name": "q"},
    )
    every = ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    made = [
        saved_by_the_library(base, tmp_path / "dense", Pooling(width, "mean"), Dense(width, 24), Normalize()),
        saved_by_the_library(base, tmp_path / "prompt", Pooling(width, "mean"), longest=30, **prompted),
        saved_by_the_library(
            base,
            tmp_path / "every",
            Pooling(width, every, include_prompt=False),
            Dense(5 * width, 40, bias=False, activation_function=None, use_residual=True),
            Normalize(),
            truncate_dim=16,
            **prompted,
        ),
    ]
    adapters = [adapter for adapter, _ in made]
    with serve(base, static=adapters, settings=RUN_TIME_LOADING, command=FORKED, runner="pooling") as server:

        def embed(name):
            reply = server.call("/v1/embeddings", model=name, input=TEXTS)
            return torch.tensor([each["embedding"] for each in reply["data"]])

        before = embed("base")
        with ThreadPoolExecutor() as pool:
            after, *found = pool.map(embed, ["base", *(adapter.name for adapter in adapters)])
        torch.testing.assert_close(after, before)
        for (_, library), vectors in zip(made, found, strict=True):
            torch.testing.assert_close(
                vectors, library.encode(TEXTS, convert_to_tensor=True), atol=1e-4, rtol=0
            )
            library.disable_adapters()
            assert (vectors - library.encode(TEXTS, convert_to_tensor=True)).abs().max() > 1e-2
        data = report("verify", adapters[0].path, "--url", server.url, "--model", adapters[0].name)[1]
        assert data["verdict"] == "matches"
        foreign = json.dumps([{"type": "own.Module", "path": ""}]).encode()
        with pytest.raises(RequestFailed, match=r"400.*side-file.*own\.Module"):
            server.load(adapters[0].with_file("modules.json", foreign))
