"""Without each patch, its fault comes back. Outside the patch's range, there is no such fault."""

import contextlib
import json

import pytest

from tests.cpu_engine.installed import IS_V1
from tests.support import beside, in_engine, kinds, oracle
from tests.support.adapters import WEIGHTS, train
from tests.support.machine import RELEASE, SMALL
from tests.support.models import base_model
from tests.support.offline import EngineError, fresh_process, offline
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve
from vllm_lora_compat.engine.table import PATCHES

pytestmark = pytest.mark.slow
HERE = {patch.name for patch in PATCHES if RELEASE in patch.releases}


@contextlib.contextmanager
def without(name, base):
    with fresh_process() as engine:
        if name in HERE:
            engine.run(in_engine.without_patch, name)
        engine.run(in_engine.start, str(base.path), SMALL)
        yield engine


@pytest.fixture(scope="module")
def good():
    return train(base_model("qwen2"))


def test_without_admission_a_bad_adapter_takes_the_engine_with_it(good):
    with without("admission-v1" if IS_V1 else "admission-v0", good.base) as engine:
        oracle.assert_matches_peft(good, *engine.complete([good]))
        engine.patience = 10
        for adapter in (good.with_file(WEIGHTS, b"damaged"), good):
            with pytest.raises((EngineError, TimeoutError)):
                engine.complete([adapter])


def test_without_offline_batch_a_refused_call_leaks_into_the_next(good):
    with without("offline-batch", good.base) as engine:
        with pytest.raises(EngineError, match="bad-file"):
            engine.complete([good, good.with_file(WEIGHTS, b"damaged")])
        answers = engine.run(in_engine.generate, [{"prompt_token_ids": [5]}], [None], {"temperature": 0})
        assert len(answers) == (2 if "offline-batch" in HERE else 1)


def test_without_prompt_logprobs_the_head_reads_the_wrong_slots(good):
    adapter = train(good.base, **kinds.KINDS["embedding_lora"])
    with without("prompt-logprobs", good.base) as engine:
        answer, _ = engine.complete([adapter, None], prompt_logprobs=1)
    assert (oracle.error(adapter.oracle, answer, good.base) > oracle.TOLERANCE) == IS_V1


@pytest.mark.releases("<0.7")
def test_without_adapter_tokenizer_a_newer_tokenizer_fails_the_request(good):
    adapter = good.with_file("tokenizer_config.json", (good.base.path / "tokenizer_config.json").read_bytes())
    newer = json.loads((good.base.path / "tokenizer.json").read_bytes()) | {"version": "9.0"}
    (adapter.path / "tokenizer.json").write_text(json.dumps(newer))
    with offline(good.base) as engine:
        oracle.assert_matches_peft(adapter, *engine.complete([adapter]))
    with without("adapter-tokenizer", good.base) as engine:
        with pytest.raises(EngineError) if "adapter-tokenizer" in HERE else contextlib.nullcontext():
            oracle.assert_matches_peft(adapter, *engine.complete([adapter]))


@pytest.mark.releases(">=0.9")
def test_without_declare_lora_gpt2_does_not_start():
    with pytest.raises(EngineError, match=r"(?i)support.*LoRA"), without("declare-lora", base_model("gpt2")):
        pass


@pytest.fixture(scope="module")
def server(good):
    settings = RUN_TIME_LOADING | {"VLLM_LORA_COMPAT_DISABLE": "http-status,reload-once"}
    with serve(good.base, settings=settings, command=FORKED) as server:
        yield server


@pytest.mark.releases(">=0.13")
def test_without_http_status_a_refusal_is_a_server_error(server, good):
    with pytest.raises(RequestFailed, match="bad-file") as refusal:
        server.load(good.with_file(WEIGHTS, b"damaged"))
    assert refusal.value.status == (500 if "http-status" in HERE else 400)


@pytest.mark.releases(">=0.15")
def test_without_reload_once_every_request_reads_the_files(server, good):
    adapter = good.copy()
    server.load(adapter, load_inplace=True)
    (adapter.path / WEIGHTS).write_bytes(b"")
    with (
        pytest.raises(RequestFailed, match="bad-file") if "reload-once" in HERE else contextlib.nullcontext()
    ):
        oracle.assert_matches_peft(adapter, server.complete(adapter))


@pytest.mark.releases(">=0.8")  # earlier ones are tested with the GPU's kernels
def test_without_cpu_kernels_a_row_without_an_adapter_gets_the_last_slot(good):
    with without("cpu-kernels", good.base) as engine:
        *_, plain = engine.complete([good, good.copy(), None])
    is_wrong = oracle.error(oracle.untuned(good.base), plain, good.base) > oracle.TOLERANCE
    assert is_wrong == ("cpu-kernels" in HERE)


@pytest.mark.releases(">=0.16")
def test_without_weight_transfer_a_reload_takes_the_slot_layers_buffers(good):
    with without("weight-transfer", good.base) as engine:
        before, during, _ = engine.run(beside.slot_buffers_in_a_reload)
    assert (before != during) == ("weight-transfer" in HERE)
