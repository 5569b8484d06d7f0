"""A name serves the version that was loaded, and a request finishes on the one that it began with."""

import shutil

import pytest

from tests.cpu_engine.installed import IS_V1
from tests.support import in_engine, kinds, planting, queueing
from tests.support.adapters import LANGUAGE, TOWER, WEIGHTS, train
from tests.support.machine import FORK, RELEASE, reserve
from tests.support.models import IMAGE_PROMPT, base_model
from tests.support.offline import EngineError, offline, planted, reference
from tests.support.oracle import (
    EFFECT,
    IMAGE,
    PROMPT,
    TOLERANCE,
    Completion,
    assert_matches_base,
    assert_matches_peft,
    error,
)

in_place = pytest.mark.releases(">=0.15")
FOLLOW = "VLLM_LORA_COMPAT_FOLLOW_RELOADS"
LONG_PROMPT = PROMPT * 14  # more than one block of the prefix cache


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def old(base):
    return train(base, seed=1)


@pytest.fixture(scope="module")
def new(base):
    return train(base, seed=2)


@pytest.fixture(scope="module")
def engine(base):
    with offline(base, reserve("dora", "tables", "norms"), enable_prefix_caching=True) as engine:
        yield engine


def evict(engine, other):
    for _ in range(5):
        engine.complete([other.copy()], max_tokens=1)


def finish(engine, count, prompt=LONG_PROMPT):
    ended = {}
    while len(ended) < count:
        ended |= engine.run(queueing.step)
    return {name: Completion(prompt, *answer) for name, answer in ended.items()}


def test_an_evicted_adapter_comes_back_whatever_has_happened_to_its_folder(engine, base, new):
    saved = kinds.train_all(base, ["plain", "dora", "embedding_lora", "tables", "norms"]).values()
    overwritten, *deleted = adapters = [each.copy() for each in saved]
    engine.complete(adapters, max_tokens=1)
    shutil.copy(new.path / WEIGHTS, overwritten.path)
    for adapter in deleted:
        shutil.rmtree(adapter.path)
    for _ in range(2):
        evict(engine, new)
        assert {adapter.id for adapter in adapters} <= engine.run(queueing.only_on_disk)
        kinds.assert_mixed_batch(engine, base, adapters, prompt_logprobs=None)


@in_place
def test_a_refused_reload_loses_nothing_at_the_next_eviction(engine, old, new):
    engine.complete([adapter := old.copy()])
    (adapter.path / WEIGHTS).write_bytes(b"damaged")
    with pytest.raises(EngineError, match="bad-file"):
        engine.run(in_engine.reload, reference(adapter))
    evict(engine, new)
    assert_matches_peft(old, *engine.complete([adapter]))


@pytest.mark.parametrize("way", [pytest.param("reload", marks=in_place), "remove"])
def test_a_running_request_finishes_on_its_version_and_later_ones_get_the_new(engine, base, old, new, way):
    adapter = old.copy()
    engine.run(queueing.queue, "running", LONG_PROMPT, reference(adapter), 8)
    assert not engine.run(queueing.step)
    shutil.copy(new.path / WEIGHTS, adapter.path)
    engine.run(
        *((in_engine.reload, reference(adapter)) if way == "reload" else (in_engine.remove, adapter.id))
    )
    if IS_V1 and RELEASE.release < (0, 9):  # it has no salts, and cannot empty a cache that is in use
        with pytest.raises(EngineError, match=r"ambiguous.*prefix cache"):
            engine.run(queueing.queue, "later", LONG_PROMPT, reference(adapter), 3)
        assert_matches_peft(old, finish(engine, 1)["running"])
        return
    engine.run(queueing.queue, "later", LONG_PROMPT, reference(adapter), 3)
    engine.run(queueing.queue, "base", LONG_PROMPT, None, 3)
    answers = finish(engine, 3)
    assert_matches_peft(old, answers["running"])
    assert_matches_peft(new, answers["later"])
    assert_matches_base(base, answers["base"])
    assert_matches_peft(new, *engine.complete([adapter], [LONG_PROMPT]))
    assert max(listed := engine.run(in_engine.list_ids)) <= adapter.id and adapter.id in listed
    engine.run(in_engine.remove, adapter.id)
    assert adapter.id not in engine.run(in_engine.list_ids)


@pytest.mark.releases(">=0.17")
def test_in_a_paused_engine_a_running_request_goes_on_with_the_new_weights(engine, base, old, new):
    adapter = old.copy()
    engine.run(queueing.queue, "running", LONG_PROMPT, reference(adapter), 8)
    engine.run(queueing.step)
    shutil.copy(new.path / WEIGHTS, adapter.path)
    engine.run(queueing.reload_while_paused, reference(adapter))
    answer = finish(engine, 1)["running"]
    first = Completion(LONG_PROMPT, answer.tokens[:1], answer.logprobs[:1])
    assert error(old.oracle, first, base) < TOLERANCE < error(old.oracle, answer, base) / EFFECT
    assert_matches_peft(new, *engine.complete([adapter], [LONG_PROMPT]))


@pytest.mark.slow
@in_place
def test_a_trainer_can_have_running_and_waiting_requests_follow_its_reloads(base, old, new):
    adapter = old.copy()
    with offline(base, {FOLLOW: "1"}, max_num_seqs=1, enable_prefix_caching=True) as engine:
        for name in ("running", "waiting"):
            engine.run(queueing.queue, name, LONG_PROMPT, reference(adapter), 8)
        engine.run(queueing.step)
        shutil.copy(new.path / WEIGHTS, adapter.path)
        engine.run(in_engine.reload, reference(adapter))
        answers = finish(engine, 2)
    assert error(old.oracle, answers["running"], base) > EFFECT * TOLERANCE
    assert_matches_peft(new, answers["waiting"])


@pytest.mark.releases(">=0.11")
def test_two_adapters_take_turns_beside_a_pinned_one(engine, base, old, new):
    pinned = [old.copy(), old.copy()]
    engine.run(in_engine.add, reference(pinned[0]))
    engine.run(queueing.pin, pinned[0].id)
    kinds.assert_mixed_batch(engine, base, [old, new, pinned[0]], prompt_logprobs=None)
    engine.run(in_engine.add, reference(pinned[1]))
    engine.run(queueing.pin, pinned[1].id)
    engine.run(queueing.queue, "no slot", PROMPT, reference(new))
    assert not finish(engine, 1)["no slot"].tokens and "pinned adapters take all" in engine.log()
    for adapter in pinned:
        engine.run(in_engine.remove, adapter.id)
    assert_matches_peft(new, *engine.complete([new]))


@pytest.mark.slow
@in_place
@pytest.mark.parametrize("follows", ["0", "1"])
def test_an_image_request_that_waits_during_a_reload_has_one_versions_weights_and_cache_keys(follows):
    base = base_model("qwen2_vl")
    old, new = (train(base, target_modules=TOWER, seed=seed) for seed in (1, 2))
    adapter, other = old.copy(), train(base, target_modules=LANGUAGE)
    image = {"prompt": IMAGE_PROMPT, "multi_modal_data": {"image": IMAGE}}
    with offline(
        base, reserve("tower") | {FOLLOW: follows}, max_loras=1, enable_prefix_caching=True
    ) as engine:
        assert_matches_peft(old, *engine.complete([adapter], [None]))
        engine.run(queueing.queue, "ahead", PROMPT, reference(other), 4)
        engine.run(queueing.queue, "image", image, reference(adapter), 3)
        engine.run(queueing.step)
        shutil.copy(new.path / WEIGHTS, adapter.path)
        engine.run(in_engine.reload, reference(adapter))
        assert_matches_peft(new if follows == "1" else old, finish(engine, 2, None)["image"])


@pytest.mark.slow
@pytest.mark.two_workers
@pytest.mark.releases(">=0.35")
def test_a_file_that_changes_between_two_workers_reads_is_refused(base, old, new):
    adapter = old.copy()
    settings = FORK | {"TEST_NEWER_FILE": str(new.path / WEIGHTS)}
    with planted(planting.overwrite_between_reads, base, settings, tensor_parallel_size=2) as engine:
        with pytest.raises(EngineError, match=r"bad-file.*changed while they were being read"):
            engine.complete([adapter])
        assert_matches_peft(new, *engine.complete([adapter]))


def test_pissa_adapters_on_heads_of_different_lengths_do_not_share_their_start(engine, base):
    fields = {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}
    for vocabulary in (0, 390, 0):
        adapter = train(base, vocabulary=vocabulary, **fields).without("base_layer")
        assert_matches_peft(adapter, *engine.complete([adapter]))
