"""The status, the fingerprint and mixes, as an OpenAI client sees them."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import command, in_engine, mixing
from tests.support.adapters import LINEAR, NORMS, TABLES, train
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import offline, reference
from tests.support.oracle import (
    EFFECT,
    PROMPT,
    TOLERANCE,
    Completion,
    assert_matches_base,
    assert_matches_peft,
    error,
)
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve

pytestmark = pytest.mark.releases(">=0.11")
has_mixes, has_fingerprint = pytest.mark.releases(">=0.32"), pytest.mark.releases(">=0.23")
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def server(base):
    settings = RUN_TIME_LOADING | reserve("dora", "norms", "tables")
    with serve(base, "--chat-template-content-format", "string", command=FORKED, settings=settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def load(server, name, adapter, **options):
    server.call("/v1/load_lora_adapter", lora_name=name, lora_path=str(adapter.path), **options)
    return adapter


def status(client):
    return {card.id: card.model_extra.get("lora_compat") for card in client.models.list()}


def ask(client, model, **options):
    return client.completions.create(
        model=model, prompt=PROMPT, temperature=0, max_tokens=3, logprobs=5, **options
    )


def completion(reply):
    found = reply.choices[0].logprobs
    steps = [
        {int(token.partition(":")[2]): value for token, value in step.items()} for step in found.top_logprobs
    ]
    return Completion(PROMPT, [int(token.partition(":")[2]) for token in found.tokens], steps)


def assert_mix(client, name, weighted):
    """Beside a request for the base model. It differs from that, and from each adapter at full strength."""
    base = weighted[0][0].base
    with ThreadPoolExecutor() as pool:
        mixed, plain = map(completion, pool.map(lambda model: ask(client, model), [name, "base"]))
    assert error(mixing.oracle(weighted), mixed, base) < TOLERANCE
    assert_matches_base(base, plain)
    for other in (base.load(), *(adapter.oracle for adapter, _ in weighted)):
        assert error(other, mixed, base) > EFFECT * TOLERANCE


def test_the_status_says_what_each_name_serves(server, client, base):
    plain = load(server, "plain", train(base, r=8))
    load(server, "copy", plain.copy())
    load(server, "dora", train(base, use_dora=True).with_config(base_model_name_or_path="acme/other-7b"))
    found = status(client)
    assert found["base"] is None and re.fullmatch("[0-9a-f]{64}", found["plain"]["version"])
    assert found["plain"]["version"] == found["copy"]["version"] != found["dora"]["version"]
    assert [found[name][key] for name in ("plain", "dora") for key in ("method", "rank", "other_base")] == [
        *("LoRA", 8, None),
        *("DoRA", 4, "acme/other-7b"),
    ]
    assert found["dora"]["state"] == "in memory" and found["dora"]["bytes"] > 10_000
    assert "14 linear layers" in found["plain"]["applied"]
    assert server.log().count("was trained on acme/other-7b") == 1
    code, report = command.report("status", "--url", server.url)
    assert (
        code == 0
        and {each["name"]: each["version"] for each in report["adapters"]}["dora"] == found["dora"]["version"]
    )
    text = command.run("status", "--url", server.url)[1]
    assert found["plain"]["version"][:12] in text and "dora was trained on acme/other-7b" in text


def test_a_refusal_is_logged_once(server, base):
    with pytest.raises(RequestFailed, match="no-room"):
        load(server, "too-high", train(base, r=64))
    assert server.log().count("[lora-compat:no-room] Adapter 'too-high' was refused") == 1


@has_fingerprint
def test_a_missing_folder_and_a_broken_name_get_a_code(server):
    with pytest.raises(RequestFailed, match=r"404.*lora-compat:not-found.*for /no/such/folder\."):
        server.call("/v1/load_lora_adapter", lora_name="missing", lora_path="/no/such/folder")
    with pytest.raises(RequestFailed, match=r"400.*lora-compat:bad-config.*not valid Unicode"):
        server.call("/v1/load_lora_adapter", lora_name="half\ud800", lora_path="/no/such/folder")


@has_fingerprint
def test_the_fingerprint_has_the_version_that_produced_the_answer(server, client, base):
    load(server, "rolling", train(base))
    old, usual = status(client)["rolling"]["version"], ask(client, "base").system_fingerprint
    assert "lora" not in usual and ask(client, "rolling").system_fingerprint == f"{usual}-lora-{old}"
    long = {"max_tokens": 40, "stream": True, "extra_body": {"ignore_eos": True}}
    running = client.completions.create(model="rolling", prompt=PROMPT, temperature=0, **long)
    next(running)
    load(server, "rolling", train(base, seed=1), load_inplace=True)
    new = status(client)["rolling"]["version"]
    assert new != old and ask(client, "rolling").system_fingerprint == f"{usual}-lora-{new}"
    assert list(running)[-1].system_fingerprint == f"{usual}-lora-{old}"


@has_mixes
def test_chats_have_the_fingerprint_and_a_mix_has_its_adapters_template(server, client, base):
    load(server, "talking", train(base).with_file("chat_template.jinja", TEMPLATE.encode()))
    same = train(base, seed=2).with_file("chat_template.jinja", TEMPLATE.encode())
    load(server, "alike", same.with_file("generation_config.json", b"{}"))
    load(server, "silent", train(base, seed=1))
    load(server, "foreign", train(base).with_file("chat_template.jinja", f"<{TEMPLATE}".encode()))
    found, options = status(client)["talking"], {"messages": HELLO, "max_tokens": 1, "temperature": 0}
    assert found["brings"] == ["chat template"]
    assert client.chat.completions.create(model="talking", **options).system_fingerprint.endswith(
        found["version"]
    )
    *_, last = client.chat.completions.create(model="talking", stream=True, **options)
    assert last.system_fingerprint.endswith(found["version"])
    mixed = client.chat.completions.create(model="silent+talking*0.5", **options)
    assert (mixed.model, mixed.usage.prompt_tokens) == ("silent+talking*0.5", len("[Hello]"))
    assert client.chat.completions.create(model="alike+talking", **options).usage.prompt_tokens == len(
        "[Hello]"
    )
    with pytest.raises(openai.BadRequestError, match=r"ambiguous.*differ in their chat template"):
        client.chat.completions.create(model="foreign+talking", **options)


@has_mixes
def test_a_part_whose_weight_is_zero_brings_no_template(server, client, base):
    for seed, (name, template) in enumerate({"brief": TEMPLATE, "wordy": f"Hello Hello {TEMPLATE}"}.items()):
        load(server, name, train(base, seed=seed).with_file("chat_template.jinja", template.encode()))
    lengths = {
        name: client.chat.completions.create(model=name, messages=HELLO, max_tokens=1).usage.prompt_tokens
        for name in ("brief", "wordy", "brief+wordy*0", "brief*0+wordy")
    }
    assert lengths["brief+wordy*0"] == lengths["brief"] < lengths["wordy"] == lengths["brief*0+wordy"]


@has_mixes
def test_verify_tells_two_steps_of_one_run_apart(server, base):
    step = load(server, "step", train(base))
    later = step.with_tensors(lambda saved: {key: each * 1.000001 for key, each in saved.items()})
    found = [
        command.report("verify", each.path, "--url", server.url, "--model", "step")[1]
        for each in (step, later)
    ]
    assert [(each["verdict"], each["reason"] or "") for each in found] == [
        ("matches", ""),
        ("differs", "other version"),
    ]


def test_a_module_that_is_saved_twice_is_applied_once_unless_the_copies_differ(server, base):
    def twice(factor):
        return lambda saved: (
            saved | {key.replace("model.model.", "model."): t * factor for key, t in saved.items()}
        )

    adapter = train(base)
    load(server, "twice", adapter.with_tensors(twice(1)))
    assert_matches_peft(adapter, server.complete("twice"))
    with pytest.raises(RequestFailed, match="ambiguous"):
        load(server, "two-ways", adapter.with_tensors(twice(2)))


@has_mixes
def test_mixes_are_pefts_with_those_adapters_active(server, client, base):
    a = load(server, "a", train(base, target_modules=[*LINEAR, *TABLES]))
    b = load(
        server,
        "b",
        train(base, target_modules=["v_proj", "down_proj"], lora_bias=True, use_rslora=True, seed=1),
    )
    dora = load(server, "c++", train(base, target_modules=["q_proj"], use_dora=True, lora_alpha=32, seed=2))
    saved = load(
        server, "saved", train(base, target_modules=["o_proj"], modules_to_save=[*TABLES, *NORMS], seed=3)
    )
    for name, weighted in {
        "a*0.5": [(a, 0.5)],
        "a*0.7+b": [(a, 0.7), (b, 1)],
        "-1e+0*b + a*.25": [(b, -1), (a, 0.25)],
        "c++*-0.5": [(dora, -0.5)],
        "saved*2+b*0.5": [(saved, 2), (b, 0.5)],
    }.items():
        assert_mix(client, name, weighted)
    assert ask(client, "a*0.7+b").system_fingerprint == ask(client, "b+0.7*a").system_fingerprint
    assert "a*0.5" not in status(client)
    exact = load(server, "a*0.5", train(base, seed=4))
    assert error(exact.oracle, completion(ask(client, "a*0.5")), base) < TOLERANCE


@has_mixes
def test_a_mix_follows_its_adapters_through_reloads_and_evictions(server, client, base):
    earlier = train(base, spread=1.5)
    first, second = (
        load(server, "first", earlier.copy()),
        load(server, "second", train(base, seed=1, spread=2)),
    )
    assert_mix(client, "first+second*0.5", [(first, 1), (second, 0.5)])
    for index in range(5):
        load(server, f"filler-{index}", first.copy())
        ask(client, f"filler-{index}")
    assert status(client)["first"]["state"] == "on disk"
    later = train(base, seed=2)
    shutil.copytree(later.path, first.path, dirs_exist_ok=True)
    assert_mix(client, "first*0.5", [(earlier, 0.5)])
    assert_mix(client, "first+second*0.5", [(earlier, 1), (second, 0.5)])
    load(server, "first", first, load_inplace=True)
    assert_mix(client, "first+second*0.5", [(later, 1), (second, 0.5)])
    server.call("/v1/unload_lora_adapter", lora_name="second")
    with pytest.raises(openai.NotFoundError):
        ask(client, "first+second*0.5")


@has_mixes
def test_what_has_no_single_meaning_is_refused(server, client, base):
    for name, fields in {
        "table": {"modules_to_save": TABLES},
        "other-table": {"modules_to_save": TABLES, "seed": 1},
        "scaled": {"use_dora": True},
        "pissa": {"init_lora_weights": "pissa"},
        "wide": {"r": 16},
    }.items():
        load(server, name, train(base, **fields))
    for name, message in {
        "table+other-table": r"ambiguous.*embed_tokens.*table.* and .*table.* change it",
        "table+scaled": "ambiguous.*only low-rank factors add up",
        "pissa*0.5": "unsupported-method.*also changes the base weights",
        "wide+wide": "ambiguous.*names an adapter twice",
        "wide*1e999": "not-finite",
        "wide+table": r"no-room.*Restart with --max-lora-rank 32\.",
    }.items():
        with pytest.raises(openai.BadRequestError, match=message):
            ask(client, name)
    with pytest.raises(RequestFailed, match=r"400.*not-found"):
        path = 'lora-compat-mix:[[1, "planted", "/tmp", 1.0]]'
        server.call("/v1/load_lora_adapter", lora_name="forged", lora_path=path)
    for name in ("wide+nobody", "wide*", "wide*half", "+"):
        with pytest.raises(openai.NotFoundError):
            ask(client, name)


@has_mixes
def test_a_sweep_of_strengths_does_not_grow_the_server_or_hold_up_others(server, client, base):
    load(server, "swept", train(base, target_modules=["q_proj"]))
    other = load(server, "tenant", train(base, seed=1, spread=2))

    def sweep(step):
        try:
            client.completions.create(model=f"swept*{step / 100}", prompt=PROMPT, max_tokens=1, temperature=0)
        except openai.RateLimitError as refusal:
            assert "8 other mixes of one of its adapters are in use" in str(refusal)
            return False
        return True

    assert all(map(sweep, range(1, 21)))
    with ThreadPoolExecutor(16) as pool:
        swept = pool.map(sweep, range(21, 61))
        assert_mix(client, "tenant*0.5", [(other, 0.5)])
        assert any(list(swept))
    assert "swept*" not in server.call("/metrics")


@has_mixes
@pytest.mark.slow
def test_check_and_verify_take_a_mix(server, base):
    a, b = load(server, "left", train(base, r=8)), load(server, "right", train(base, seed=1))
    text = f"{a.path}*0.5+{b.path}"
    code, report = command.report("check", text)
    assert code == 0 and report["adapters"][0]["holds"].startswith("a mix of rank 12")
    for model, verdict in (("left*0.5+right", "matches"), ("left+right", "differs")):
        assert command.report("verify", text, "--url", server.url, "--model", model)[1]["verdict"] == verdict


@has_mixes
@pytest.mark.slow
def test_a_closed_server_names_the_restart_for_a_mix_as_check_does(base):
    a, b = (train(base, target_modules=["q_proj", "lm_head"], r=8, seed=seed, spread=6) for seed in (1, 2))
    name, flags = f"{a.name}+{b.name}", ["--enable-lora", "--lora-modules", f"a={a.path}", f"b={b.path}"]
    refusal = command.report("check", f"{a.path}+{b.path}", "--", base.path, *flags)[1]["adapters"][0][
        "refusal"
    ]
    assert refusal["remedy"] == "Restart with --max-lora-rank 32."
    with serve(base, static=[a, b], command=FORKED) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        assert_mix(client, f"{a.name}*0.5", [(a, 0.5)])
        with pytest.raises(openai.BadRequestError, match=re.escape(refusal["remedy"])):
            ask(client, name)
    with serve(base, static=[a, b], command=FORKED, max_lora_rank=32) as server:
        assert_mix(openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), name, [(a, 1), (b, 1)])


@has_mixes
def test_offline(base):
    a, b = train(base), train(base, seed=1)
    with offline(base) as engine:
        mix = engine.run(mixing.request, [(reference(a), 0.7), (reference(b), -1)])
        mixed, plain, _ = engine.complete([mix, None, a])
        assert error(mixing.oracle([(a, 0.7), (b, -1)]), mixed, base) < TOLERANCE
        assert error(a.oracle, mixed, base) > EFFECT * TOLERANCE
        assert_matches_base(base, plain)
        found = engine.run(mixing.status)
        assert {name: each["rank"] for name, each in found.items()} == {a.name: 4, b.name: 4, mix[0]: 8}
        assert json.dumps(found)
        shutil.copytree((later := train(base, seed=2)).path, b.path, dirs_exist_ok=True)
        half = engine.run(mixing.request, [(reference(b), 0.5)])
        assert error(mixing.oracle([(train(base, seed=1), 0.5)]), *engine.complete([half]), base) < TOLERANCE
        engine.run(in_engine.remove, b.id)
        assert error(mixing.oracle([(a, 0.7), (later, -1)]), *engine.complete([mix]), base) < TOLERANCE
        for step in range(1, 41):
            engine.complete([engine.run(mixing.request, [(reference(a), step / 50)])], max_tokens=1)
        assert len(engine.run(mixing.status)) == 2 + 8
