"""An adapter's own labels, activation and pooling, against transformers and sentence-transformers."""

import json
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import in_engine
from tests.support.adapters import Adapter, train, train_classifier
from tests.support.command import report
from tests.support.models import Base, base_model, scratch
from tests.support.offline import offline, reference
from tests.support.oracle import PROMPT, TOLERANCE, logits
from tests.support.sentence_folders import (
    LONG,
    PROMPTS,
    SETTINGS,
    SHORT,
    TEMPLATE,
    TRANSFORMER,
    edited,
    embedder,
    encoder,
    library,
    reranker,
    with_longest,
    with_prompts,
    with_template,
    word_pieces,
)
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve

pytestmark = [pytest.mark.releases(">=0.32"), pytest.mark.slow]
TEXTS = [SHORT, LONG]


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
        renamed = adapter.with_file("config.json", json.dumps({"id2label": dict(enumerate("xyz"))}).encode())
        assert verified(server, adapter, adapter) == ("matches", "")
        verdict, faults = verified(server, renamed, adapter)
        assert verdict == "differs" and "calls label" in faults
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
        for (_, model), vectors in zip(made, found, strict=True):
            torch.testing.assert_close(
                vectors, model.encode(TEXTS, convert_to_tensor=True), atol=1e-4, rtol=0
            )
            model.disable_adapters()
            assert (vectors - model.encode(TEXTS, convert_to_tensor=True)).abs().max() > 1e-2
        data = report("verify", adapters[0].path, "--url", server.url, "--model", adapters[0].name)[1]
        assert data["verdict"] == "matches"
        foreign = json.dumps([{"type": "own.Module", "path": ""}]).encode()
        with pytest.raises(RequestFailed, match=r"400.*side-file.*own\.Module"):
            server.load(adapters[0].with_file("modules.json", foreign))


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=1e-4, rtol=0)


def far(found, other):
    return (torch.as_tensor(found) - torch.as_tensor(other)).abs().max() > 2e-3


def loaded(server, adapter):
    server.load(adapter)
    return adapter


def verified(server, adapter, served_as):
    data = report("verify", adapter.path, "--url", server.url, "--model", served_as.name)[1]
    return data["verdict"], " ".join(data["chat_faults"])


def embed(server, adapter, texts=TEXTS, **options):
    reply = server.call("/v1/embeddings", model=adapter.name if adapter else "base", input=texts, **options)
    return [each["embedding"] for each in reply["data"]]


class TestEmbedders:
    @pytest.fixture(scope="class")
    def server(self):
        with serve(encoder(), settings=RUN_TIME_LOADING, command=FORKED, runner="pooling") as server:
            before = embed(server, None)
            yield server
            close(embed(server, None), before)

    @pytest.fixture(scope="class")
    def plain(self):
        return library(embedder()).encode(TEXTS)

    @pytest.mark.parametrize("pools_prompt", [True, False])
    def test_named_prompts(self, server, plain, pools_prompt):
        adapter = edited(
            with_prompts(embedder(), "title"), "1_Pooling/config.json", include_prompt=pools_prompt
        )
        model = library(adapter := loaded(server, edited(adapter, TRANSFORMER, document_length=40)))
        for input_type, expected in {
            None: model.encode(TEXTS),
            "query": model.encode_query(TEXTS),
            "search_query": model.encode_query(TEXTS),
            "search_document": model.encode_document(TEXTS),
            "title": model.encode(TEXTS, prompt_name="title"),
        }.items():
            close(embed(server, adapter, input_type=input_type), expected)
            reply = server.call("/v2/embed", model=adapter.name, texts=TEXTS, input_type=input_type)
            close(reply["embeddings"]["float"], expected)
            assert far(expected, plain)
        with pytest.raises(RequestFailed, match=r"400.*'other'.*query, document, title"):
            embed(server, adapter, input_type="other")
        with pytest.raises(RequestFailed, match=r"400.*input_type"):
            embed(server, adapter, [2, 5, 3], input_type="query")

    @pytest.mark.parametrize(
        "change",
        [
            lambda adapter: edited(adapter, TRANSFORMER, do_lower_case=True),
            lambda adapter: edited(adapter, TRANSFORMER, processing_kwargs={"text": {"max_length": 12}}),
            lambda adapter: edited(
                adapter, "tokenizer_config.json", model_max_length=20, truncation_side="left"
            ),
            lambda adapter: with_template(
                with_prompts(adapter, "title"), add_generation_prompt=True, max_length=60
            ),
        ],
        ids=["do_lower_case", "processing_kwargs", "left", "template"],
    )
    def test_settings_that_change_the_tokens(self, server, plain, change):
        model = library(adapter := loaded(server, change(embedder())))
        close(embed(server, adapter), expected := model.encode(TEXTS))
        close(server.call("/v2/embed", model=adapter.name, texts=TEXTS)["embeddings"]["float"], expected)
        close(embed(server, adapter, input_type="query"), model.encode_query(TEXTS))
        assert far(expected, plain)

    def test_a_request_may_lower_the_limit_or_forbid_the_cut(self, server):
        adapter = loaded(server, with_longest(embedder(), 30))
        close(embed(server, adapter, truncate_prompt_tokens=200), library(adapter).encode(TEXTS))
        close(
            embed(server, adapter, truncate_prompt_tokens=9), library(with_longest(adapter, 9)).encode(TEXTS)
        )
        with pytest.raises(RequestFailed, match=r"400.*at most 30 tokens"):
            server.call("/v2/embed", model=adapter.name, texts=TEXTS, truncate="NONE")
        with pytest.raises(RequestFailed, match=r"400.*maximum context length"):
            embed(server, loaded(server, with_longest(embedder(), 400)), LONG * 9)

    def test_a_chat_gets_the_prompt_and_the_templates_variables(self, server):
        adapter = with_template(with_prompts(embedder(), "title"), add_generation_prompt=True, max_length=60)

        def chat(adapter, text):
            messages = [{"role": "user", "content": text}]
            return server.call("/v1/embeddings", model=adapter.name, messages=messages)["data"][0][
                "embedding"
            ]

        close(chat(loaded(server, adapter), SHORT), library(adapter).encode(SHORT))
        with pytest.raises(RequestFailed, match=r"400.*at most 60 tokens"):
            chat(adapter, LONG)
        with pytest.raises(RequestFailed, match=r"400.*do_lower_case"):
            chat(loaded(server, edited(adapter, TRANSFORMER, do_lower_case=True)), SHORT)

    def test_dimensions(self, server):
        model = library(adapter := loaded(server, edited(embedder(), SETTINGS, truncate_dim=8)))
        for width in (4, 16):
            close(
                embed(server, adapter, dimensions=width), expected := model.encode(TEXTS, truncate_dim=width)
            )
            reply = server.call("/v2/embed", model=adapter.name, texts=TEXTS, output_dimension=width)
            close(reply["embeddings"]["float"], expected)
            unit = model.encode(TEXTS, truncate_dim=width, normalize_embeddings=True)
            close(embed(server, adapter, dimensions=width, use_activation=True), unit)
            assert far(unit, expected)
        with pytest.raises(RequestFailed, match=r"400.*24 values"):
            embed(server, adapter, dimensions=25)
        with pytest.raises(RequestFailed, match=r"400.*atryoshka"):
            embed(server, None, dimensions=4)

    def test_scores_are_cosines_or_refused(self, server, plain):
        def score(adapter):
            return server.call("/score", model=adapter.name, text_1=SHORT, text_2=LONG)["data"][0]["score"]

        assert score(loaded(server, embedder().copy())) == pytest.approx(float(plain[0] @ plain[1]), abs=1e-4)
        adapter = loaded(server, edited(embedder(), SETTINGS, similarity_fn_name="euclidean"))
        with pytest.raises(RequestFailed, match=r"400.*euclidean"):
            score(adapter)
        close(embed(server, adapter), plain)

    def test_a_dense_layer_that_overflows_fails_only_its_own_requests(self, server, plain):
        adapter = edited(embedder(), "2_Dense/config.json", activation_function="torch.nn.Identity")
        tensors = load_file(path := adapter.path / "2_Dense/model.safetensors")
        save_file({key: 3e38 * tensor.sign() for key, tensor in tensors.items()}, path)
        sound = loaded(server, embedder().copy())
        server.load(adapter)
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(embed, server, each) for each in (adapter, sound) * 4]
        for failed, answered in zip(calls[::2], calls[1::2], strict=True):
            assert failed.exception().status == 400 and "not-finite" in str(failed.exception())
            close(answered.result(), plain)

    def test_a_template_that_fails_or_a_damaged_file_harms_no_other(self, server, plain):
        endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
        adapter = loaded(
            server,
            with_template(embedder(), "{% if 'Short' in messages[0].content %}" + endless + "{% endif %}x"),
        )
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(embed, server, adapter, [SHORT] * 8)  # a second each
            time.sleep(0.5)
            started = time.monotonic()
            embed(server, None)
            assert time.monotonic() - started < 3
        assert slow.exception().status == 400 and "chat template" in str(slow.exception())
        with pytest.raises(RequestFailed, match=rf"400.*{TRANSFORMER}"):
            server.load(embedder().with_file(TRANSFORMER, b'{"max_seq'))
        close(embed(server, loaded(server, embedder().copy())), plain)

    def test_verify_sees_each_setting_that_the_server_lacks(self, server):
        served = loaded(server, edited(with_longest(embedder(), 120), SETTINGS, prompts={"query": "find: "}))
        assert verified(server, served, served) == ("matches", "")
        modules = json.loads((served.path / "modules.json").read_bytes())
        for adapter, named in (
            (with_longest(served, 100), "a long text"),
            (edited(served, SETTINGS, similarity_fn_name="manhattan"), "cosine"),
            (edited(served, "tokenizer_config.json", truncation_side="left"), "a long text"),
            (edited(served, SETTINGS, prompts={"query": "SEEK: "}), "'query'"),
            (served.with_file("modules.json", json.dumps(modules[:-1]).encode()), "answer to a text"),
        ):
            verdict, faults = verified(server, adapter, served)
            assert verdict == "differs" and named in faults


def score(server, adapter, **options):
    name = adapter.name if adapter else "base"
    reply = server.call("/score", model=name, text_1=SHORT, text_2=TEXTS, **options)
    return [each["score"] for each in reply["data"]]


def with_tokenizer(adapter, tokenizer):
    adapter = adapter.copy()
    tokenizer.save_pretrained(adapter.path)
    return adapter


def with_other_letters(adapter):
    return with_tokenizer(adapter, word_pieces("zyxwvutsrqponmlkjihgfedcba.,ASNOTHER"))


PAIRS = [(SHORT, text) for text in TEXTS]


class TestCrossEncoders:
    @pytest.fixture(scope="class")
    def server(self):
        options = {"settings": RUN_TIME_LOADING, "command": FORKED, "runner": "pooling"}
        with serve(encoder(is_reranker=True), **options) as server:
            before = score(server, None)
            yield server
            close(score(server, None), before)

    @pytest.mark.parametrize(
        "change",
        [
            lambda adapter: with_longest(adapter, 18),
            lambda adapter: with_prompts(adapter, "query"),
            with_other_letters,
            lambda adapter: edited(adapter, TRANSFORMER, do_lower_case=True),
            lambda adapter: with_template(
                with_prompts(adapter, "title"), add_generation_prompt=True, max_length=80
            ),
        ],
        ids=["max_length", "default prompt", "tokenizer", "do_lower_case", "template"],
    )
    def test_scores_and_ranks_are_those_of_predict(self, server, change):
        expected = library(adapter := loaded(server, change(reranker()))).predict(PAIRS)
        close(score(server, adapter), expected)
        ranked = server.call("/rerank", model=adapter.name, query=SHORT, documents=TEXTS)["results"]
        close([each["relevance_score"] for each in ranked], expected[[each["index"] for each in ranked]])
        assert far(expected, library(reranker()).predict(PAIRS))

    def test_a_folder_with_only_a_tokenizer(self, server):
        whole = with_longest(with_other_letters(reranker()), 18)
        adapter = whole.copy()
        for name in ("modules.json", SETTINGS, TRANSFORMER):
            (adapter.path / name).unlink()
        close(score(server, loaded(server, adapter), use_activation=False), library(whole).predict(PAIRS))

    def test_a_requests_own_options(self, server):
        model = library(adapter := loaded(server, with_prompts(reranker(), "query")))
        close(score(server, adapter, input_type="title"), model.predict(PAIRS, prompt=PROMPTS["title"]))
        close(score(server, adapter, max_tokens_per_doc=1), model.predict([(SHORT, "A")] * 2))

    def test_a_token_type_that_the_model_lacks_does_not_reach_it(self, server):
        adapter = edited(
            reranker(),
            "tokenizer_config.json",
            tokenizer_class="PreTrainedTokenizerFast",
            model_input_names=["input_ids", "token_type_ids"],
        )
        tokenizer = json.loads((adapter.path / "tokenizer.json").read_bytes())
        tokenizer["post_processor"]["pair"][-1]["SpecialToken"]["type_id"] = 7
        adapter = loaded(server, adapter.with_file("tokenizer.json", json.dumps(tokenizer).encode()))
        with pytest.raises(RequestFailed, match=r"400.*token type 7"):
            score(server, adapter)

    def test_verify_sees_each_setting_that_the_server_lacks(self, server):
        served = loaded(server, with_longest(reranker(), 200))
        assert verified(server, served, served) == ("matches", "")
        for adapter in (
            with_longest(served, 170),
            with_prompts(served, "query"),
            edited(served, SETTINGS, activation_fn="torch.nn.modules.activation.Softplus"),
        ):
            assert verified(server, adapter, served)[0] == "differs"
        templated = loaded(server, with_template(served, add_generation_prompt=True))
        assert verified(server, templated, templated) == ("matches", "")


def _embed_offline(texts, adapter, input_type, dimensions):
    from vllm import PoolingParams

    params = PoolingParams(dimensions=dimensions, extra_kwargs={"input_type": input_type})
    request = in_engine.lora_request(adapter)
    results = in_engine.llm.embed(texts, pooling_params=params, lora_request=request, use_tqdm=False)
    return [each.outputs.embedding for each in results]


def _score_offline(adapter):
    results = in_engine.llm.score(SHORT, TEXTS, lora_request=in_engine.lora_request(adapter), use_tqdm=False)
    return [each.outputs.score for each in results]


def test_named_prompts_offline():
    model = library(adapter := with_prompts(embedder(), "title"))
    with offline(encoder(), runner="pooling") as engine:
        close(engine.run(_embed_offline, TEXTS, reference(adapter), None, None), model.encode(TEXTS))
        found = engine.run(_embed_offline, TEXTS, reference(adapter), "query", 8)
    close(found, model.encode_query(TEXTS, truncate_dim=8))
    assert far(found, model.encode(TEXTS, truncate_dim=8))


def test_a_cross_encoder_offline():
    adapter = with_longest(with_prompts(with_other_letters(reranker()), "query"), 40)
    with offline(adapter.base, runner="pooling") as engine:
        close(engine.run(_score_offline, reference(adapter)), library(adapter).predict(PAIRS))


def test_a_cross_encoder_that_scores_by_the_logits_of_two_tokens():
    from sentence_transformers import CrossEncoder

    base, pair = base_model("qwen3_tied"), (SHORT, LONG)
    base = Base(shutil.copytree(base.path, scratch() / "yes-or-no"), base.model_class)
    words = (
        (base.path / "tokenizer.json").read_text().replace("<unused300>", "no").replace("<unused310>", "yes")
    )
    (base.path / "tokenizer.json").write_text(words)
    (base.path / "chat_template.jinja").write_text(TEMPLATE)
    model = CrossEncoder(str(base.path), device="cpu")
    untuned = float(model.predict([pair])[0])
    torch.manual_seed(0)
    model.add_adapter(
        peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=32, init_lora_weights=False)
    )
    model.save(str(path := scratch() / "by-logits"), create_model_card=False)
    adapter, expected = Adapter(base, path, 0, path).copy(), float(CrossEncoder(str(path)).predict([pair])[0])
    other = edited(adapter, "1_LogitScore/config.json", true_token_id=311)
    line = shlex.split(report("check", adapter.path, "--base", base.path)[1]["servers"][0]["serve"])
    with serve(base, *line[line.index("--runner") :], command=FORKED, settings=RUN_TIME_LOADING) as server:
        server.load(adapter)
        answer = server.call("/rerank", model=adapter.name, query=pair[0], documents=[pair[1]])
        with pytest.raises(RequestFailed, match=r"400.*classifier_from_token.*<unused311>"):
            server.load(other)
    assert answer["results"][0]["relevance_score"] == pytest.approx(expected, abs=TOLERANCE)
    assert abs(expected - untuned) > 10 * TOLERANCE


def test_scoring_by_logits_is_refused_on_a_model_that_changes_its_logits():
    from transformers import Gemma2Config, GraniteConfig

    from vllm_lora_compat.engine.frontend.folder.pooling_profile import check_logits
    from vllm_lora_compat.refusal import AdapterRefused

    check_logits(GraniteConfig(logits_scaling=1))
    for config, field in ((GraniteConfig(logits_scaling=8), "scaling"), (Gemma2Config(), "softcapping")):
        with pytest.raises(AdapterRefused, match=f"classifier.*{field}"):
            check_logits(config)
