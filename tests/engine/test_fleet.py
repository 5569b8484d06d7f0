"""One server with other people's adapters: files that change, go bad or go away."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.adapters import CONFIG, WEIGHTS, train
from tests.support.machine import NO_DISK
from tests.support.models import base_model, scratch
from tests.support.oracle import PROMPT, assert_matches_base, assert_matches_peft
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve
from vllm_lora_compat import __version__

pytestmark = pytest.mark.releases(">=0.6")  # 0.5.4 loads nothing at run time
LONG_PROMPT = PROMPT * 14  # more than one block of the prefix cache
LOADS = 'vllm:lora_compat_adapter_loads_total{{code="{}",outcome="{}"}}'


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def good(base):
    return train(base)


@pytest.fixture(scope="module")
def server(base):
    settings = RUN_TIME_LOADING | {"VLLM_LORA_RESOLVER_CACHE_DIR": str(scratch())}
    settings |= NO_DISK | {"VLLM_LORA_COMPAT_RESERVE": "dora"}
    with serve(base, "--enable-prefix-caching", settings=settings, command=FORKED) as server:
        yield server


def use(server, adapter, **options):
    server.load(adapter, **options)
    return server.complete(adapter, LONG_PROMPT)


def assert_refused(server, adapter, code):
    with pytest.raises(RequestFailed, match=f"lora-compat:{code}") as refusal:
        use(server, adapter)
    assert refusal.value.status == 400


def test_loads_are_counted_by_outcome_and_code(server, good):
    series = [LOADS.format("", "served"), LOADS.format("bad-file", "refused")]
    before = [server.metric(name) for name in series]
    use(server, adapter := good.copy())
    server.complete(adapter)
    assert_refused(server, good.with_file(WEIGHTS, b"damaged"), "bad-file")
    assert [server.metric(name) - old for name, old in zip(series, before, strict=True)] == [1, 1]
    assert server.metric(f'vllm:lora_compat_info{{mode="exact",version="{__version__}"}}') == 1


def test_configs_that_would_stall_the_engine_are_refused(server, good):
    assert_refused(server, good.with_config(rank_pattern={r"(.|\w|\w\w)*(.|\w)*\d{9}": 4}), "too-large")
    with ((huge := good.copy()).path / CONFIG).open("ab") as file:
        file.truncate(200 << 20)
    assert_refused(server, huge, "too-large")
    assert_matches_peft(good, use(server, good.copy()))


@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_an_evicted_adapter_whose_files_went_bad_fails_alone(server, good, damage):
    gone, *others = (good.copy() for _ in range(6))
    for adapter in (gone, *others):
        use(server, adapter)
    (gone.path / WEIGHTS).unlink() if damage == "deleted" else (gone.path / WEIGHTS).write_bytes(b"\0" * 99)
    with pytest.raises(RequestFailed, match=r"400.*lora-compat:(not-found|bad-file)"):
        server.complete(gone)
    assert_matches_peft(good, server.complete(others[0]))


@pytest.mark.releases(">=0.7")
def test_a_missing_folder_is_not_found(server, good):
    with pytest.raises(RequestFailed) as missing:
        server.load(replace(good, path=good.path / "absent"))
    assert missing.value.status == 404


@pytest.mark.parametrize(
    "way", ["unload", "eviction", pytest.param("in_place", marks=pytest.mark.releases(">=0.15"))]
)
def test_new_weights_under_the_same_name_and_path_get_no_cached_prefix(server, base, good, way):
    adapter, newer = good.copy(), train(base, seed=5)
    use(server, adapter)
    shutil.copy(newer.path / WEIGHTS, adapter.path)
    assert_matches_peft(good, server.complete(adapter, LONG_PROMPT))  # nothing changes until it is read again
    if way == "eviction":
        for _ in range(5):
            use(server, good.copy())
        with pytest.raises(RequestFailed, match=r"400.*bad-file.*no longer those that were loaded"):
            server.complete(adapter)
    server.unload(adapter) if way != "in_place" else None
    server.load(adapter, **({"load_inplace": True} if way == "in_place" else {}))
    for _ in range(2):
        assert_matches_peft(newer, server.complete(adapter, LONG_PROMPT))


@pytest.mark.releases(">=0.15")
def test_a_reload_in_place_with_wrong_shapes_leaves_the_old_weights_serving(server, good):
    use(server, adapter := good.copy(), load_inplace=True)
    narrow = good.with_tensors(lambda saved: {k: t[:, :-1] if "lora_A" in k else t for k, t in saved.items()})
    shutil.copy(narrow.path / WEIGHTS, adapter.path)
    with pytest.raises(RequestFailed, match=r"400.*lora-compat:wrong-shape"):
        server.load(adapter, load_inplace=True)
    assert_matches_peft(good, server.complete(adapter))


@pytest.mark.releases(">=0.9")
def test_the_filesystem_resolver_finds_adapters_for_the_plugin(server, base):
    adapter = train(base, use_dora=True)
    assert json.loads((adapter.path / CONFIG).read_text())["base_model_name_or_path"] == str(base.path)
    assert_matches_peft(adapter, server.complete(adapter))  # never loaded by name


def resident(server):
    processes = [server.process, *server.process.children(recursive=True)]
    return {process.pid: process.memory_info().rss for process in processes}


@pytest.mark.slow
def test_soak(server, base, good):
    """200 loads into two slots, one in five of them bad, while other requests run."""
    sources = [
        good,
        train(base, seed=1, use_dora=True),
        train(base, seed=2, target_modules=["q_proj", "lm_head"]),
    ]
    draw, live, early = random.Random(0), [], None
    with ThreadPoolExecutor(3) as pool:
        for number in range(200):
            targets = [*(draw.choice(live) for _ in live[:1]), None][: 1 + (number % 10 == 0)]
            running = [
                (t, pool.submit(server.complete, t and t[1], PROMPT[:4], max_tokens=1)) for t in targets
            ]
            source = draw.choice(sources)
            if number % 5 == 4:
                assert_refused(server, source.renamed(r"layers\.1\.", "layers.9."), "no-such-module")
            else:
                server.load(adapter := source.copy())
                live.append((source, adapter))
            for target, answer in running:
                assert_matches_peft(target[0], answer.result()) if target else assert_matches_base(
                    base, answer.result()
                )
            if len(live) > 8:
                server.unload(live.pop(draw.randrange(len(live)))[1])
            early = resident(server) if number == 50 else early
    late = resident(server)
    print(f"resident memory grew by {(sum(late.values()) - sum(early.values())) / 2**20:.1f} MiB")
    assert late.keys() == early.keys()
    assert sum(late.values()) - sum(early.values()) < 16 << 20
