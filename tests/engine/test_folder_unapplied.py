"""Where a folder cannot be applied, only the requests that it would change are refused."""

import shutil
from dataclasses import replace

import pytest
import transformers

from tests.support import folders, in_engine, offline_text
from tests.support.adapters import train
from tests.support.machine import RELEASE
from tests.support.models import base_model, scratch
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import PROMPT, assert_matches_peft, greedy
from tests.support.server import RequestFailed, serve

BASE_TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
MARKS_SYSTEM = "{% for m in messages %}{{ '!' if m.role == 'system' else '' }}[{{ m.content }}]{% endfor %}"
CHAT = [{"role": "user", "content": "Hi"}]
WITH_SYSTEM = [{"role": "system", "content": "Sit."}, *CHAT]
earlier = pytest.mark.releases("<0.32")


@pytest.fixture(scope="module")
def base():
    plain = base_model("llama")
    path = shutil.copytree(plain.path, scratch() / "llama-brackets", dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.chat_template = BASE_TEMPLATE
    tokenizer.save_pretrained(path)
    return replace(plain, path=path)


def saved_by_a_trainer(adapter, template):
    copy, tokenizer = adapter.copy(), transformers.AutoTokenizer.from_pretrained(adapter.base.path)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(copy.path)
    return copy


@pytest.fixture(scope="module")
def adapters(base):
    bare = train(base)
    end = greedy(bare.oracle, PROMPT, 1)[0]
    return {
        "copy": saved_by_a_trainer(bare, BASE_TEMPLATE),
        "saved": saved_by_a_trainer(bare, MARKS_SYSTEM),
        "template": bare.with_file("chat_template.jinja", MARKS_SYSTEM.encode()),
        "pointer": bare.with_file("chat_template.jinja", folders.POINTER),
        "ending": folders.with_json(bare, "generation_config.json", {"eos_token_id": float(end)}),
    }


@pytest.fixture(scope="module")
def server(base, adapters):
    with serve(base, static=adapters.values()) as server:
        yield server


def prompt_length(server, adapter, messages, **options):
    body = {"model": adapter.name, "messages": messages, "max_tokens": 1} | options
    return server.call("/v1/chat/completions", **body)["usage"]["prompt_tokens"]


@earlier
def test_only_the_chats_that_its_template_would_write_otherwise_are_refused(server, adapters):
    assert prompt_length(server, adapters["copy"], WITH_SYSTEM) == len("[Sit.][Hi]")
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for messages in (CHAT, in_parts):
        assert prompt_length(server, adapters["template"], messages) == len("[Hi]")
    for stream in (False, True):
        with pytest.raises(RequestFailed, match=r"400.*chat_template.jinja.*--chat-template"):
            prompt_length(server, adapters["template"], WITH_SYSTEM, stream=stream)
    with pytest.raises(RequestFailed, match=r"400.*chat_template.jinja is a Git LFS pointer"):
        prompt_length(server, adapters["pointer"], CHAT)
    for name in ("template", "pointer"):
        assert_matches_peft(adapters[name], server.complete(adapters[name]))


@pytest.mark.releases("<0.11")
def test_a_template_that_the_engine_takes_with_the_tokenizer_is_served(server, adapters):
    assert prompt_length(server, adapters["saved"], WITH_SYSTEM) == len("![Sit.][Hi]")


@earlier
def test_its_end_token_stops_it_and_no_other(server, adapters):
    def ends(adapter, **options):
        body = {"model": adapter.name, "prompt": PROMPT, "max_tokens": 2, "temperature": 0} | options
        return {each["finish_reason"] for each in server.call("/v1/completions", **body)["choices"]}

    assert ends(adapters["ending"]) == ends(adapters["ending"], n=2, temperature=1, top_k=1) == {"stop"}
    assert ends(adapters["copy"]) == ends(adapters["ending"], ignore_eos=True) == {"length"}


@earlier
@pytest.mark.slow
def test_offline(base, adapters):
    with offline(base) as engine:
        with pytest.raises(EngineError, match=r"generation_config.json cannot be read"):
            engine.complete([adapters["copy"].with_file("generation_config.json", b"{")])
        assert_matches_peft(adapters["template"], *engine.complete([adapters["template"]]))
        if RELEASE.release > (0, 5, 4):
            assert len(engine.run(offline_text.chat, CHAT, reference(adapters["template"]))) == len("[Hi]")
            with pytest.raises(EngineError, match="--chat-template"):
                engine.run(offline_text.chat, WITH_SYSTEM, reference(adapters["template"]))


@pytest.mark.releases(">=0.6.5,<0.32")
@pytest.mark.slow
def test_image_settings_fail_only_requests_with_images():
    base = base_model("qwen2_vl")
    copy = train(base, target_modules=r".*layers\.\d+\.self_attn\.q_proj")
    transformers.AutoProcessor.from_pretrained(base.path).save_pretrained(copy.path)
    smaller = {"image_processor": {"min_pixels": 784, "max_pixels": 3136}}
    other = folders.with_json(copy, "processor_config.json", smaller)
    with serve(base, static=[copy, other]) as server:
        assert_matches_peft(copy, server.describe_image(copy))
        assert_matches_peft(other, server.complete(other))
        with pytest.raises(RequestFailed, match=r"400.*image settings in processor_config.json"):
            server.describe_image(other)


@pytest.mark.releases(">=0.11")
@pytest.mark.slow
def test_where_no_front_end_looks_at_the_folder_a_worker_refuses_one_that_differs(base, adapters):
    """Offline, that setting only tells the plugin that its front end is not there."""
    with offline(
        base, {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_LORA_COMPAT_DISABLE": "folder-checks"}
    ) as engine:
        engine.run(in_engine.add, reference(adapters["copy"]))
        for name, file in (("template", "chat_template.jinja"), ("ending", "generation_config.json")):
            with pytest.raises(EngineError, match=f"side-file.*{file}"):
                engine.run(in_engine.add, reference(adapters[name]))
