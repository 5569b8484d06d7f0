"""An adapter's own template, tokens and end, against transformers on its folder."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import transformers

from tests.support import folders, in_engine, offline_text
from tests.support.adapters import TABLES, train
from tests.support.command import report
from tests.support.hub import hub
from tests.support.machine import reserve
from tests.support.models import END, IMAGE_PROMPT, VOCABULARY, base_model, make_tokenizer, scratch
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import IMAGE, Completion, assert_matches_base, assert_matches_peft, greedy, logits
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve

whole_folder = pytest.mark.releases(">=0.32")
BASE_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '[' * add_generation_prompt }}"
)
TURNS = "{%% for m in messages %%}%s{{ m.role }}:{{ m.content }}{{ eos_token }}{%% endfor %%}"
CHAT = [{"role": "user", "content": "Is <cat> a <dog>?"}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def base():
    plain = base_model("llama")
    path = shutil.copytree(plain.path, scratch() / "llama-chat", dirs_exist_ok=True)
    folders.as_it_stands(path)
    (path / "chat_template.jinja").write_text(BASE_TEMPLATE)
    return replace(plain, path=path)


def with_tokens(base, start, end, seed):
    adapter = train(base, vocabulary=VOCABULARY + 2, modules_to_save=TABLES, seed=seed)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([start])
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.chat_template = TURNS % start
    tokenizer.save_pretrained(adapter.path)
    return adapter


@pytest.fixture(scope="module")
def tenants(base):
    """They give the same two ids different meanings."""
    return [with_tokens(base, "<cat>", "<purr>", 1), with_tokens(base, "<dog>", "<woof>", 2)]


@pytest.fixture(scope="module")
def server(base, tenants):
    options = {"max_loras": 3, "trust_request_chat_template": True, "return_tokens_as_token_ids": None}
    options |= {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    with serve(base, settings=RUN_TIME_LOADING | reserve("all"), command=FORKED, **options) as server:
        for adapter in tenants:
            server.load(adapter)
        yield server


def library_ids(owner, messages=CHAT, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(owner.path)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def chat(server, adapter, messages=CHAT, **options):
    body = {"temperature": 0, "max_tokens": 3, "return_token_ids": True} | options
    return server.call(
        "/v1/chat/completions", model=adapter.name if adapter else "base", messages=messages, **body
    )


def forced(server, adapter, token, **options):
    return chat(server, adapter, logit_bias={token: 100}, **options)


def ending_at(adapter, ids):
    return adapter.with_file("generation_config.json", json.dumps({"eos_token_id": ids}).encode())


def loaded(server, adapter):
    server.load(adapter)
    return adapter


@whole_folder
def test_each_gets_its_own_ids_in_one_batch(server, base, tenants):
    models = [None, *tenants] * 2
    options = {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True, "ignore_eos": True}
    with ThreadPoolExecutor(len(models)) as pool:
        replies = list(pool.map(lambda model: chat(server, model, **options), models))
    assert len({tuple(reply["prompt_token_ids"]) for reply in replies}) == 3
    for model, reply in zip(models, replies, strict=True):
        assert reply["prompt_token_ids"] == library_ids(model or base)
        (choice,) = reply["choices"]
        tops = (step["top_logprobs"] for step in choice["logprobs"]["content"])
        steps = [{int(top["token"].partition(":")[2]): top["logprob"] for top in each} for each in tops]
        answer = Completion(reply["prompt_token_ids"], choice["token_ids"], steps)
        assert_matches_peft(model, answer) if model else assert_matches_base(base, answer)


@whole_folder
def test_added_tokens_are_read_and_written_as_their_own(server, tenants):
    for adapter, word in zip(tenants, ("<cat>", "<dog>"), strict=True):
        reply = server.call("/tokenize", model=adapter.name, prompt=word, return_token_strs=True)
        assert (reply["tokens"], reply["token_strs"]) == ([VOCABULARY], [word])
        assert server.call("/detokenize", model=adapter.name, tokens=[VOCABULARY])["prompt"] == word
        choices = forced(server, adapter, VOCABULARY, n=2, temperature=1)["choices"]
        assert [each["message"]["content"] for each in choices] == [3 * word] * 2
        events = re.findall(r"data: (\{.*)", forced(server, adapter, VOCABULARY, stream=True))
        assert "".join(json.loads(each)["choices"][0]["delta"]["content"] for each in events) == 3 * word
    assert len(server.call("/tokenize", model="base", prompt="<cat>")["tokens"]) == len("<cat>")


@whole_folder
def test_its_end_tokens_stop_it_and_no_other(server, base, tenants):
    def ends(adapter, token, **options):
        return {each["finish_reason"] for each in forced(server, adapter, token, **options)["choices"]}

    listed = json.dumps({"eos_token_id": [45.0, "1000000000"]}).encode("utf-16")
    listed = loaded(server, train(base).with_file("generation_config.json", listed))
    assert ends(tenants[0], VOCABULARY + 1, n=2, temperature=1) == ends(tenants[0], END) == {"stop"}
    assert ends(listed, 45) == ends(listed, 45, min_tokens=1) == {"stop"}
    assert ends(None, 45) == ends(tenants[0], 45) == ends(listed, 45, ignore_eos=True) == {"length"}
    assert "end token is not in the model's vocabulary" in server.log()


@whole_folder
@pytest.mark.parametrize("stream", [False, True])
def test_beam_search_stops_at_its_end_token(server, base, stream):
    adapter = train(base)
    likeliest = logits(adapter.oracle, library_ids(base))[-1].topk(2).indices.tolist()
    adapter = loaded(server, ending_at(adapter, likeliest))
    reply = chat(server, adapter, use_beam_search=True, n=2, stream=stream, length_penalty=0)
    assert set(re.findall(r"finish_reason\W+(stop|length)", str(reply))) == {"stop"}


@whole_folder
def test_too_many_end_tokens_are_refused_before_they_reach_the_engine(server, base):
    with pytest.raises(RequestFailed, match=r"65 end tokens, and the limit is 64"):
        server.load(ending_at(train(base), list(range(65))))
    adapter = loaded(server, ending_at(train(base), list(range(64))))
    for options in ({}, {"min_tokens": 1, "ignore_eos": True}):
        with pytest.raises(RequestFailed, match=r"400.*at most 128 stop tokens"):
            chat(server, adapter, stop_token_ids=list(range(100, 200)), **options)
    assert chat(server, adapter)["choices"]


@whole_folder
def test_a_token_that_its_tables_lack_never_reaches_the_model(server, base):
    adapter, beyond = train(base), f"<added{VOCABULARY + 299}>"
    make_tokenizer(VOCABULARY + 300).save_pretrained(adapter.path)
    server.load(adapter)
    for options in ({"messages": [{"role": "user", "content": beyond}]}, {"bad_words": [beyond]}):
        with pytest.raises(RequestFailed, match="400"):
            chat(server, adapter, **options)
    assert "tokens that its tables lack" in server.log() and chat(server, adapter)["choices"]


@whole_folder
def test_a_requests_template_wins_and_tools_that_its_own_cannot_show_are_refused(server, base, tenants):
    assert chat(server, tenants[0], chat_template="{{ '<cat>' }}")["prompt_token_ids"] == [VOCABULARY]
    expected = library_ids(tenants[0], tools=TOOLS, chat_template=BASE_TEMPLATE)
    assert chat(server, tenants[0], tools=TOOLS, chat_template=BASE_TEMPLATE)["prompt_token_ids"] == expected
    with pytest.raises(RequestFailed, match=r"400.*chat_template.jinja cannot show tools.*--chat-template"):
        chat(server, tenants[0], tools=TOOLS)
    named = loaded(server, showing_tools(tenants[0]))
    assert chat(server, named, tools=TOOLS)["prompt_token_ids"] == library_ids(named, tools=TOOLS) == expected
    assert chat(server, named)["prompt_token_ids"] == library_ids(tenants[0])


def showing_tools(adapter):
    copy = adapter.copy()
    (copy.path / "additional_chat_templates").mkdir()
    (copy.path / "additional_chat_templates" / "tool_use.jinja").write_text(BASE_TEMPLATE)
    return copy


@whole_folder
def test_a_grammar_is_refused_only_for_an_adapter_with_added_tokens(server, base, tenants):
    adapter = loaded(server, showing_tools(tenants[0]))
    choice = {"structured_outputs": {"choice": ["<cat>"]}}
    for options in (
        choice,
        {"response_format": {"type": "json_object"}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "look_up"}}},
    ):
        with pytest.raises(RequestFailed, match=r"400.*structured outputs.*<cat>.*--tokenizer"):
            chat(server, adapter, **options)
    other = loaded(server, train(base).with_file("chat_template.jinja", (TURNS % "#").encode()))
    assert chat(server, other, max_tokens=9, **choice)["choices"][0]["message"]["content"] == "<cat>"


@whole_folder
def test_a_damaged_file_is_refused_by_name(server, base, tenants):
    for name in ("tokenizer_config.json", "generation_config.json"):
        with pytest.raises(RequestFailed, match=f"400.*{name} cannot be read"):
            server.load(tenants[0].with_file(name, b'{"eos_token'))
    name = "chat_template.jinja"
    for adapter in (tenants[0].with_file(name, folders.POINTER), folders.linked_to_nothing(tenants[0], name)):
        with pytest.raises(RequestFailed, match=f"400.*{name} is a"):
            chat(server, loaded(server, adapter))
        assert server.call("/v1/completions", model=adapter.name, prompt="<cat>", max_tokens=1)["choices"]


@whole_folder
def test_a_tenants_tokenizer_harms_no_other(server, base, tenants):
    def with_steps(**steps):
        return folders.with_steps(train(base), **steps)

    for steps in ({"decoder": folders.STRIPS_ENDS}, {"normalizer": folders.replacing("a", 999 * "a")}):
        with pytest.raises(RequestFailed, match=r"400.*tokenizer.json could hold up or stop the server"):
            server.load(with_steps(**steps))
    longer = loaded(server, with_steps(normalizer=folders.replacing("a", 30 * "b")))
    assert server.call("/tokenize", model=longer.name, prompt="a")["tokens"] == make_tokenizer().encode(
        30 * "b"
    )
    with pytest.raises(RequestFailed, match=r"400.*normalizer in tokenizer.json makes this text longer"):
        server.call("/v1/completions", model=longer.name, prompt=1000 * "a")
    second_text = [{"Sequence": {"id": "B", "type_id": 0}}]
    framing = {"type": "TemplateProcessing", "single": second_text, "pair": second_text, "special_tokens": {}}
    panicking = loaded(server, with_steps(post_processor=framing))
    with pytest.raises(RequestFailed, match=r"400.*tokenizers library panic"):
        server.call("/v1/completions", model=panicking.name, prompt="a")
    assert chat(server, tenants[0])["prompt_token_ids"] == library_ids(tenants[0])


@whole_folder
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ 'a' * 10 ** 8 }}", "too long|more than"),
        ("{% set n = 10 ** 10 if 'cat' in messages[0].content else 1 %}{{ 'a' | center(n) }}", "MiB"),
        (
            "{% set many = range(99999 if 'cat' in messages[0].content else 1) %}"
            "{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}.",
            "more than 1 s",
        ),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
    ids=["syntax", "constant", "memory", "time", "escape"],
)
def test_a_bad_template_fails_only_its_own_chats(server, base, tenants, template, cause):
    adapter = loaded(server, train(base).with_file("chat_template.jinja", template.encode()))
    with pytest.raises(RequestFailed, match=f"400.*chat template failed.*({cause})"):
        chat(server, adapter)
    reply = server.call(
        "/v1/completions", model=adapter.name, prompt=[17], max_tokens=1, temperature=0, return_token_ids=True
    )
    assert reply["choices"][0]["token_ids"] == greedy(adapter.oracle, [17], 1)
    assert chat(server, tenants[0])["prompt_token_ids"] == library_ids(tenants[0])


@whole_folder
def test_a_reload_brings_the_new_folder_and_a_refused_one_does_not(server, tenants):
    def reload(source):
        server.call(
            "/v1/load_lora_adapter", lora_name=name.name, lora_path=str(source.path), load_inplace=True
        )

    name, newer = loaded(server, tenants[0].copy()), tenants[1].copy()
    with pytest.raises(RequestFailed):
        reload(tenants[1].with_config(peft_type="NONE"))
    assert chat(server, name)["prompt_token_ids"] == library_ids(tenants[0])
    reload(newer)
    shutil.rmtree(newer.path)
    assert chat(server, name)["prompt_token_ids"] == library_ids(tenants[1])


@whole_folder
def test_ms_swifts_tokens_and_system_prompt(server, base):
    adapter = train(base, vocabulary=VOCABULARY + 112, modules_to_save=TABLES)
    for path in adapter.path.glob("tokenizer*"):
        path.unlink()
    args = folders.swift_args(["[{{QUERY}}]["], ["]"], "Sit.", new_special_tokens=["<dog>"])
    adapter = loaded(server, adapter.with_file("args.json", json.dumps(args).encode()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.path)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<dog>"]})
    reply = forced(server, adapter, VOCABULARY)
    assert reply["prompt_token_ids"] == tokenizer.encode(f"[Sit.][{CHAT[0]['content']}][")
    assert reply["choices"][0]["message"]["content"] == 3 * "<dog>"
    other = loaded(
        server, folders.with_json(train(base), "args.json", folders.swift_args(["Q:{{QUERY}}"], []))
    )
    with pytest.raises(RequestFailed, match=r"400.*args.json names ms-swift's template.*chat_template.jinja"):
        chat(server, other)


@whole_folder
def test_a_copy_of_the_bases_files_brings_nothing_and_no_code_is_run(server, base, tenants, tmp_path):
    copy = train(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.path)
    tokenizer(["a", "bb"], padding=True, truncation=True, max_length=1)  # as a trainer leaves it
    tokenizer.save_pretrained(copy.path)
    assert f"'{loaded(server, copy).name}' brings" not in server.log()
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    coded = tenants[0].with_file("tokenizer_config.json", json.dumps(config).encode())
    coded = loaded(server, coded.with_file("own.py", f"open({str(tmp_path / 'ran')!r}, 'w')".encode()))
    assert server.call("/tokenize", model=coded.name, prompt="<cat>")["tokens"] == [VOCABULARY]
    assert not (tmp_path / "ran").exists()


@whole_folder
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_that_an_editor_saved_again_reads_as_before(server, tenants, encoding):
    adapter = tenants[0]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        adapter = adapter.with_file(name, (adapter.path / name).read_text().encode(encoding))
    assert chat(server, loaded(server, adapter))["prompt_token_ids"] == library_ids(tenants[0])
    assert forced(server, adapter, VOCABULARY + 1, ignore_eos=True)["choices"][0]["message"]["content"] == ""


@whole_folder
@pytest.mark.slow
def test_verify_sees_whether_the_folder_is_applied(base, tenants):
    adapter = train(base, seed=4).with_file("chat_template.jinja", (TURNS % "#").encode())
    adapter = adapter.with_file("generation_config.json", b'{"eos_token_id": 45}')
    for settings, verdict, faults in (
        ({}, "matches", 0),
        ({"VLLM_LORA_COMPAT_DISABLE": "adapter-folder"}, "differs", 2),
    ):
        with serve(base, static=[adapter], settings=settings, command=FORKED) as server:
            data = report("verify", adapter.path, "--url", server.url, "--model", adapter.name)[1]
            assert (data["verdict"], len(data["chat_faults"])) == (verdict, faults)


@whole_folder
@pytest.mark.slow
def test_the_servers_template_wins_and_a_hub_id_names_a_subfolder(base, tenants, tmp_path):
    shutil.copytree(tenants[0].path, tmp_path / "run" / "checkpoint-2")
    with hub(tmp_path / "cache") as remote:
        remote.publish("org/run", tmp_path / "run", branch="second")
        modules = ("--lora-modules", f"{tenants[0].name}=org/run/checkpoint-2@second")
        with serve(base, *modules, settings=remote.settings, chat_template="{{ '<cat>!' }}") as server:
            assert chat(server, tenants[0])["prompt_token_ids"] == [VOCABULARY, *make_tokenizer().encode("!")]


@whole_folder
@pytest.mark.slow
def test_an_offline_batch(base, tenants):
    models = [tenants[0], None, tenants[1]]
    with offline(base, reserve(*tenants)) as engine:
        (held,) = engine.run(in_engine.chat, [CHAT], [reference(tenants[0])])
        again = [CHAT], [reference(replace(tenants[1], id=tenants[0].id))]
        try:  # an id that is held keeps its weights, and so its template, whichever folder is named
            assert engine.run(in_engine.chat, *again) == [held]
        except EngineError as error:
            assert "is already used" in str(error)  # vLLM's own answer, where it checks
        with pytest.raises(EngineError, match="once for each adapter"):
            engine.run(offline_text.beam_search, [reference(each) for each in tenants])
        found = engine.run(in_engine.chat, [CHAT] * 3, [reference(each) for each in models])
    assert found == [library_ids(each or base) for each in models]


@whole_folder
@pytest.mark.slow
def test_a_copy_of_a_tokenizer_whose_class_transformers_corrects_is_the_served_one(tmp_path):
    base, adapter = base_model("phi3"), train(base_model("phi3"), target_modules=["o_proj"])
    base = replace(base, path=shutil.copytree(base.path, tmp_path / "base"))
    (base.path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    for path in base.path.glob("tokenizer*"):
        shutil.copy(path, adapter.path)
    with offline(base) as engine:
        assert_matches_peft(adapter, *engine.complete([adapter]))
        assert "brings its own" not in engine.log()


@whole_folder
@pytest.mark.slow
def test_two_api_servers(base, tenants):
    with serve(base, static=tenants, api_server_count=2) as server:
        for adapter in tenants * 3:
            assert chat(server, adapter)["prompt_token_ids"] == library_ids(adapter)
        assert "is not the base model's" not in server.log()


@whole_folder
@pytest.mark.slow
def test_its_image_size_is_used_and_what_cannot_be_applied_fails_only_images():
    base = base_model("qwen2_vl")
    adapter = train(base, target_modules=["q_proj"])
    processor = transformers.AutoProcessor.from_pretrained(base.path)
    processor.image_processor = transformers.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=56 * 56)
    processor.save_pretrained(adapter.path)
    harmful = adapter.with_file("processor_config.json", b'{"image_processor": {"patch_size": 7}}')
    for_text = adapter.with_file(
        "chat_template.jinja", b"{% for m in messages %}{{ '>' + m.content }}{% endfor %}"
    )
    with serve(base, static=[adapter, harmful, for_text], command=FORKED) as server:
        for model, owner in ((adapter, adapter), (None, base), (adapter, adapter)):
            own = transformers.AutoProcessor.from_pretrained(owner.path)
            expected = own(text=[IMAGE_PROMPT], images=[IMAGE])["input_ids"][0]
            assert chat(server, model, server.about_image(), max_tokens=1)["prompt_token_ids"] == list(
                expected
            )
        assert len(expected) < len(
            transformers.AutoProcessor.from_pretrained(base.path)(text=[IMAGE_PROMPT], images=[IMAGE])[
                "input_ids"
            ][0]
        )
        assert chat(server, for_text)["prompt_token_ids"] == make_tokenizer().encode(f">{CHAT[0]['content']}")
        assert chat(server, harmful)["choices"]
        for model, cause in ((for_text, "cannot show image"), (harmful, "processor_config.json.*patch_size")):
            with pytest.raises(RequestFailed, match=f"400.*{cause}"):
                chat(server, model, server.about_image())


@pytest.mark.slow
@pytest.mark.releases(">=0.11")
def test_the_log_names_what_is_not_applied(base):
    adapter = train(base).with_file("chat_template.jinja", b"{{ messages }}")
    adapter = adapter.with_file("generation_config.json", b'{"eos_token_id": 45}')
    with offline(base, {"VLLM_LORA_COMPAT_DISABLE": "adapter-folder"}) as engine:
        assert_matches_peft(adapter, *engine.complete([adapter]))
        assert re.findall("The (.*) saved with the adapter is not", engine.log()) == [
            "chat template",
            "end token",
        ]


@whole_folder
@pytest.mark.slow
def test_an_adapter_that_a_medium_chooses_offline_must_be_named_if_it_changes_the_prompt():
    base = base_model("qwen2_vl")
    adapter = train(base, target_modules=["q_proj"])
    adapter = folders.with_json(adapter, "preprocessor_config.json", {"min_pixels": 784, "max_pixels": 3136})
    with offline(base, default_mm_loras={"image": str(adapter.path)}) as engine:
        with pytest.raises(EngineError, match="Name the adapter in lora_request"):
            engine.run(offline_text.about_image, IMAGE_PROMPT, IMAGE)


@whole_folder
@pytest.mark.slow
def test_a_reasoning_parser_reads_the_adapters_own_tokens(base):
    marked = shutil.copytree(base.path, scratch() / "llama-reasoning")
    tokenizer = json.loads((marked / "tokenizer.json").read_bytes())
    for old, new in (("<unused300>", "<think>"), ("<unused301>", "</think>")):
        tokenizer["model"]["vocab"][new] = tokenizer["model"]["vocab"].pop(old)
    (marked / "tokenizer.json").write_text(json.dumps(tokenizer))
    adapter = train(replace(base, path=marked), vocabulary=VOCABULARY + 2, modules_to_save=TABLES)
    adapter = folders.with_tokenizer(adapter, "<think>", "</think>")
    with serve(adapter.base, static=[adapter], command=FORKED, reasoning_parser="deepseek_r1") as server:
        for model, end in ((None, 301), (adapter, VOCABULARY + 1)):
            events = re.findall(r"data: (\{.*)", forced(server, model, end, stream=True))
            deltas = [json.loads(each)["choices"][0]["delta"] for each in events]
            assert not any("</think>" in (each.get("reasoning") or "") for each in deltas)
            with_other = forced(server, model, 17, stream=True)
            assert '"reasoning":"2' in with_other
        assert '"reasoning":"<unused301>' in forced(server, adapter, 301, stream=True)


@pytest.mark.releases(">=0.36")
@pytest.mark.slow
def test_a_renderer_without_jinja_fails_only_the_chats_of_an_adapter_with_a_template(base):
    plain = train(base)
    own = plain.with_file("chat_template.jinja", (TURNS % "#").encode())
    with serve(base, static=[own], command=FORKED, tokenizer_mode="qwen4") as server:
        with pytest.raises(RequestFailed, match=r"400.*side-file.*chat_template.jinja.*--tokenizer-mode hf"):
            chat(server, own)
        assert_matches_peft(plain, server.complete(own))
