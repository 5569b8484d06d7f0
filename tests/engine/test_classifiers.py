"""Saved heads, on generating and on pooling engines."""

import pytest
import torch
from safetensors.torch import load_file, save

from tests.support import in_engine, oracle
from tests.support.adapters import WEIGHTS, train, train_classifier
from tests.support.machine import FOR_TRITON, IS_OLD, RELEASE, TRITON, reserve
from tests.support.models import base_model, make_tokenizer
from tests.support.offline import EngineError, offline
from tests.support.oracle import PROMPT, TOLERANCE, assert_classifies_as_peft, assert_matches_base

needs_pooling = pytest.mark.releases(">=0.10")
SAMPLING = [
    {},
    {"temperature": 2.0, "top_k": 1, "top_p": 0.1, "max_tokens": 20, "min_tokens": 5, "seed": 3},
    {"temperature": 1.0, "n": 6, "repetition_penalty": 2.0, "presence_penalty": 2.0, "stop": ["0", "1", "2"]},
]


@pytest.fixture(scope="module")
def generating():
    with offline(base_model("llama")) as engine:
        yield engine


@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_classifier_answers_with_one_digit_whatever_the_sampling(generating, sampling):
    digits = make_tokenizer().convert_tokens_to_ids([str(digit) for digit in range(10)])
    prompt = [*digits[:3], *PROMPT]  # so that a repetition penalty would bite
    adapters = [train_classifier(base_model("llama"), labels, seed=labels) for labels in (3, 10)]
    for adapter, answer in zip(
        adapters, generating.complete(adapters, [prompt] * 2, logprobs=11, **sampling), strict=True
    ):
        (step,) = answer.logprobs
        scores = [step[digit] for digit in digits[: adapter.labels]]
        assert_classifies_as_peft(adapter, scores, prompt, oracle.log_softmax)
        assert answer.tokens == [digits[scores.index(max(scores))]]
        assert all(value < -1000 for token, value in step.items() if token not in digits[: adapter.labels])


def test_generation_carries_on_beside_a_classifier(generating):
    base = base_model("llama")
    plain = train(base)
    digit, tuned, untuned = generating.complete([train_classifier(base, 2), plain, None])
    assert len(digit.tokens) == 1 and len(tuned.tokens) == len(untuned.tokens) == 3
    oracle.assert_matches_peft(plain, tuned)
    assert_matches_base(base, untuned)


@pytest.mark.parametrize("labels", [1, 11])
def test_labels_that_are_not_digits_are_sent_to_a_pooling_server(generating, labels):
    release = "vLLM 0.* or later with " if IS_OLD else ""
    with pytest.raises(
        EngineError, match=f"lora-compat:classifier.*{release}--runner pooling --convert classify"
    ):
        generating.complete([train_classifier(base_model("llama"), labels)])


def assert_batch_classifies(engine, task, adapters, as_probabilities=False):
    """Beside the base model, whose own answer must be the one that it gives alone."""
    batch = [adapters[0], None, *adapters[1:], adapters[0]]
    prompts = [PROMPT[: len(PROMPT) - index % 3] for index in range(len(batch))]
    answers = engine.pool(task, batch, prompts, as_probabilities)
    transform = oracle.softmax if as_probabilities else torch.clone
    for adapter, prompt, answer in zip(batch, prompts, answers, strict=True):
        if adapter:
            assert_classifies_as_peft(adapter, answer, prompt, transform)
    alone = engine.pool(task, [None], prompts[1:2], as_probabilities)[0]
    torch.testing.assert_close(torch.tensor(answers[1]), torch.tensor(alone), atol=TOLERANCE, rtol=0)
    return torch.tensor(alone), prompts[1]


@needs_pooling
def test_decoder_heads_with_different_labels_share_a_batch():
    base = base_model("llama_classifier")
    adapters = [train_classifier(base, labels, seed=labels) for labels in (5, 1, 40)]
    head = load_file(adapters[1].path / WEIGHTS)["base_model.model.score.weight"]
    value_head = save({"v_head.summary.weight": head, "v_head.summary.bias": torch.zeros(1)})
    adapters.append(adapters[1].without("score").with_file("value_head.safetensors", value_head))
    with offline(base, runner="pooling", convert="classify") as engine:
        with pytest.raises(EngineError, match=r"side-file.*reward\.safetensors: holds a value head"):
            engine.pool(
                "classify", [adapters[1].without("score").with_file("reward.safetensors", value_head)]
            )
        assert_batch_classifies(engine, "classify", adapters)


@pytest.mark.releases(">=0.35")
def test_a_limit_on_labels_is_named_where_no_reservation_would_help():
    base = base_model("llama_classifier")
    few, many = (train_classifier(base, labels) for labels in (3, 5))
    with offline(base, reserve(many), runner="pooling", convert="classify", max_lora_cls_labels=4) as engine:
        with pytest.raises(EngineError, match=r"no-room.*Restart with --max-lora-cls-labels 5\."):
            engine.pool("classify", [many])
        assert_batch_classifies(engine, "classify", [few])


@pytest.mark.releases(">=0.19")
def test_a_decoder_labels_every_token():
    base = base_model("llama_classifier")
    options = {"model_class": "LlamaForTokenClassification", "task_type": "TOKEN_CLS"}
    adapters = [train_classifier(base, labels, seed=labels, **options) for labels in (5, 3)]
    with offline(
        base, runner="pooling", convert="classify", pooler_config={"task": "token_classify"}
    ) as engine:
        assert_batch_classifies(engine, "token_classify", adapters)


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_a_decoder_that_labels_tokens_starts_on_the_gpus_kernels():
    base = base_model("llama_classifier")
    adapter = train_classifier(base, 5, model_class="LlamaForTokenClassification", task_type="TOKEN_CLS")
    pooling = {"runner": "pooling", "convert": "classify", "pooler_config": {"task": "token_classify"}}
    with offline(base, TRITON, **FOR_TRITON | pooling) as engine:
        engine.run(in_engine.profile_run)
        (scores,) = engine.pool("token_classify", [adapter])
    assert_classifies_as_peft(adapter, scores, tolerance=oracle.HALF_TOLERANCE)


@needs_pooling
@pytest.mark.parametrize(
    ("name", "task_type", "task"),
    [
        ("bert_classifier", "SEQ_CLS", "classify"),
        ("roberta_classifier", "SEQ_CLS", "classify"),
        pytest.param("bert_tagger", "TOKEN_CLS", "token_classify", marks=pytest.mark.releases(">=0.11.1")),
        pytest.param(
            "roberta_tagger",
            "TOKEN_CLS",
            "token_classify",
            marks=[pytest.mark.releases(">=0.35"), pytest.mark.slow],
        ),
    ],
)
def test_encoder_heads(name, task_type, task):
    base = base_model(name)
    options = {"model_class": None, "task_type": task_type}
    # RoBERTa's head, and BERT's earlier, runs inside the model, whose output has one width for all requests.
    is_fixed = name == "roberta_tagger" or (task == "token_classify" and RELEASE.release < (0, 33))
    many, few = (2, 2) if is_fixed else (7, 3)
    # Asked for raw scores, earlier releases skip BERT's tanh along with the softmax.
    as_probabilities = task == "classify" and RELEASE.release < (0, 35)
    adapters = [
        train_classifier(base, many, target_modules=["query", "dense"], **options),
        train_classifier(
            base, 2, target_modules=["value"], modules_to_save=["LayerNorm"], seed=1, spread=1.5, **options
        ),
        train_classifier(base, few, target_modules=["key", "word_embeddings"], bias="all", seed=2, **options),
    ]
    with offline(base, reserve(*adapters[not is_fixed :]), max_model_len=128) as engine:
        alone, prompt = assert_batch_classifies(engine, task, adapters, as_probabilities)
        if is_fixed:
            with pytest.raises(EngineError, match=r"classifier: has 7 outputs.*cannot vary"):
                engine.pool(task, [train_classifier(base, 7, target_modules=["query"], **options)])
    scores = oracle.logits(base.load(), prompt)
    torch.testing.assert_close(
        alone, scores.softmax(-1) if as_probabilities else scores, atol=TOLERANCE, rtol=0
    )


@needs_pooling
def test_an_embedding_server_takes_a_bare_backbone_and_refuses_a_head():
    base = base_model("llama")
    adapter = train(base, model_class="LlamaModel", task_type="FEATURE_EXTRACTION")
    with offline(base, runner="pooling", convert="embed") as engine, torch.no_grad():
        tuned, untuned = map(torch.tensor, engine.pool("embed", [adapter, None]))
        expected = adapter.oracle(input_ids=torch.tensor([PROMPT])).last_hidden_state[0, -1]
        assert (tuned - expected).abs().max() < TOLERANCE < (untuned - expected).abs().max() / oracle.EFFECT
        with pytest.raises(EngineError, match="--convert classify"):
            engine.pool("embed", [train_classifier(base, 2)])
