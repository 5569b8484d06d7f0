"""Loads that run beside the steps of a real server."""

import http.client
import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support import aborting, hostile, planting
from tests.support.adapters import WEIGHTS, train
from tests.support.machine import FORK, NO_DISK, SMALL, reserve
from tests.support.methods import train_method
from tests.support.models import base_model, scratch
from tests.support.offline import fresh_process, reference
from tests.support.oracle import PROMPT, Completion, assert_matches_base, assert_matches_peft
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve, wait_until

pytestmark = pytest.mark.releases(">=0.11")
ROOM_FOR = 4.5  # adapters


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def good(base):
    return train(base)


class Gate:
    """Each derivation notes itself in a file, and waits while another one exists."""

    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        (self.folder / "notes").write_text("")
        (self.folder / "shut").touch()

    def __exit__(self, *_):
        (self.folder / "shut").unlink()

    def notes(self):
        return (self.folder / "notes").read_text().splitlines()

    def wait_for_one(self):
        wait_until(self.notes)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


def gated(base, gate, settings, habit=planting.derive_behind_a_gate, **options):
    settings = RUN_TIME_LOADING | reserve("dora") | {"TEST_GATE": str(gate.folder)} | settings
    return serve(base, settings=settings, command=FORKED, habit=habit, **options)


@pytest.fixture(scope="module")
def server(base, good, gate):
    room = ROOM_FOR * (good.path / WEIGHTS).stat().st_size / 2**30
    settings = {"VLLM_LORA_COMPAT_HOST_GIB": str(room), "VLLM_LORA_RESOLVER_CACHE_DIR": str(scratch())}
    with gated(base, gate, settings, max_cpu_loras=16) as server:
        yield server


def test_others_are_answered_and_loaded_while_one_loads(server, base, good, gate):
    dora, other = train(base, use_dora=True), good.copy()
    with ThreadPoolExecutor() as pool:
        with gate:
            loading = pool.submit(server.load, dora)
            gate.wait_for_one()
            server.load(other)
            assert_matches_peft(good, server.complete(other))
            assert_matches_base(base, server.complete())
            wait_until(lambda: re.search(f"'{dora.name}' has been loading for .*0 of 14", server.log()))
            assert not loading.done()
        loading.result()
    assert_matches_peft(dora, server.complete(dora))
    for adapter in (dora, other):
        server.unload(adapter)


def test_storage_that_has_stalled_holds_up_no_other_load(server, good):
    slow, other = [good.with_file("generation_config.json", b"{}") for _ in range(2)], good.copy()
    with ThreadPoolExecutor(12) as pool:
        with hostile.stalled(slow[0].path / WEIGHTS, slow[1].path / "generation_config.json"):
            waiting = [pool.submit(server.complete, each) for each in slow * 6]
            time.sleep(0.5)
            server.load(other)
            assert_matches_peft(good, server.complete(other))
            assert not any(each.done() for each in waiting)
        for each in waiting:
            assert_matches_peft(good, each.result())
    for adapter in (*slow, other):
        server.unload(adapter)


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_merges_that_hang_hold_up_no_other_load(base, good, gate):
    merged = train_method(base, "OFT")
    with gated(base, gate, reserve(merged)) as server, ThreadPoolExecutor() as pool:
        loads = [pool.submit(server.load, merged.copy()) for _ in range(3)]
        with hostile.hung_merges(server, 3):
            server.load(good)
            assert_matches_peft(good, server.complete(good))
            assert not any(each.done() for each in loads)
        assert all("ended with status" in str(each.exception()) for each in loads)


def test_an_adapter_that_has_no_room_is_refused_before_any_derivation(server, base, gate):
    with gate, pytest.raises(RequestFailed, match="no-room"):
        server.load(train(base, r=12, init_lora_weights="pissa"))
    assert not gate.notes()


@pytest.mark.slow
@pytest.mark.releases(">=0.15")
def test_a_load_ends_when_its_request_is_given_up(base, good, gate):
    adapter = train(base, use_dora=True, seed=1)
    with gated(base, gate, NO_DISK, planting.derive_behind_a_gate_every_time, max_loras=1) as server:
        for each in (adapter, *(good.copy() for _ in range(3))):  # which evict it
            server.load(each)
        with gate:
            client = http.client.HTTPConnection(server.url.removeprefix("http://"))
            body = json.dumps({"model": adapter.name, "prompt": PROMPT})
            client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            gate.wait_for_one()
            client.close()
            wait_until(lambda: f"Loading adapter '{adapter.name}' was cancelled" in server.log())
        assert_matches_base(base, server.complete())
        assert len(gate.notes()) == 1
        assert_matches_peft(adapter, server.complete(adapter))


@pytest.mark.slow
def test_an_abort_ends_a_request_that_waits_and_the_last_one_ends_the_load(base, gate):
    abandoned, shared, *others = (train(base, use_dora=True, seed=seed) for seed in range(1, 5))
    settings = FORK | reserve("dora") | {"TEST_GATE": str(gate.folder), "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with fresh_process(settings) as process:
        process.run(planting.derive_behind_a_gate)
        adapters = [reference(each) for each in (abandoned, shared, *others)]
        seen = process.run(aborting.abort_during_loads, str(base.path), SMALL, adapters, PROMPT, gate.folder)
    assert seen.ends == [[("abort", 0)] * choices for choices in (1, 2, 1, 1, 1)]
    assert seen.prompts == [PROMPT] * 5
    assert (seen.abandoned_after, seen.unfinished) == (1, 0)
    for adapter, answer in zip((shared, abandoned), seen.answers, strict=True):
        assert_matches_peft(adapter, Completion(PROMPT, *answer))


def test_unloaded_adapters_make_room_and_the_metrics_follow(server, good):
    size, loads = (
        (good.path / WEIGHTS).stat().st_size,
        'vllm:lora_compat_adapter_load_seconds_count{outcome="served"}',
    )
    counts = []
    for _ in range(8):
        server.load(adapter := good.copy())
        counts.append(server.metric(loads))
        assert_matches_peft(good, server.complete(adapter))
        server.unload(adapter)
    assert counts[-1] - counts[0] == 7
    assert 0.8 * size < server.metric("vllm:lora_compat_cached_bytes") < 2 * size


def test_a_resolvers_adapter_is_refused_with_the_cause(server, good):
    with pytest.raises(RequestFailed, match=r"400.*lora-compat:bad-file"):
        server.complete(good.with_file(WEIGHTS, b"damaged"))


def test_a_path_that_is_too_long_is_the_clients_error(server, good):
    with pytest.raises(RequestFailed, match=r"400.*lora-compat:not-found.*too long"):
        server.load(replace(good, path=good.path / ("x" * 300)))


@pytest.mark.slow
@pytest.mark.two_workers
def test_two_workers_divide_the_derivations(base, gate):
    adapter = train(base, use_dora=True, init_lora_weights="pissa")
    with gate:
        pass
    with gated(base, gate, {}, tensor_parallel_size=2) as server:
        server.load(adapter)
        assert_matches_peft(adapter, server.complete(adapter))
    assert sorted(Counter(gate.notes()).values()) == [14, 14]  # by process: 7 layers, of two kinds each
