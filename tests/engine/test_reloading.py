"""New weights in an engine that is running: an adapter's, or the base model's."""

import shutil
from dataclasses import replace

import pytest

from tests.support import in_engine, kinds
from tests.support.adapters import WEIGHTS, train
from tests.support.machine import reserve
from tests.support.models import base_model, retrained
from tests.support.offline import offline
from tests.support.oracle import PROMPT, assert_matches_base, assert_matches_peft

TOWER = r".*visual\.blocks\.\d+\.attn\.(qkv|proj)"


def test_an_id_that_is_used_again_gets_no_cached_prefix():
    base = base_model("qwen2")
    first, second = train(base), train(base, seed=1)
    adapter = first.copy()
    with offline(base, enable_prefix_caching=True) as engine:
        assert_matches_peft(first, *engine.complete([adapter], [PROMPT * 14]))
        engine.run(in_engine.remove, adapter.id)
        shutil.copy(second.path / WEIGHTS, adapter.path)
        for _ in range(2):
            assert_matches_peft(second, *engine.complete([adapter], [PROMPT * 14]))


@pytest.mark.releases(">=0.14")
def test_new_tower_weights_get_no_cached_image():
    base = base_model("qwen2_vl")
    first, second = (train(base, target_modules=TOWER, seed=seed, spread=2) for seed in (1, 2))
    adapter = first.copy()
    with offline(base, reserve("tower")) as engine:
        assert_matches_peft(first, *engine.complete([adapter], [None]))
        engine.run(in_engine.remove, adapter.id)
        shutil.copy(second.path / WEIGHTS, adapter.path)
        assert_matches_peft(second, *engine.complete([adapter], [None]))


@pytest.mark.parametrize(
    "through",
    ["trainer", *(pytest.param(way, marks=pytest.mark.releases(">=0.35")) for way in ("path", "iterator"))],
)
def test_what_was_derived_from_the_base_weights_follows_them(through):
    base = base_model("qwen2")
    newer = retrained(base, through, lambda key: through != "trainer" or "_proj" not in key)
    # The first saves a copy of the tables, which is no change until the base's own have changed.
    names = ["embedding_lora", "dora", "pissa", "bias", "plain"]
    adapters = list(kinds.train_all(base, names).values())
    with offline(
        base, reserve("dora", "tables", *adapters), max_cpu_loras=8, enable_prefix_caching=False
    ) as engine:
        engine.complete(copies := [each.copy() for each in adapters])
        for each in copies:
            shutil.rmtree(each.path)
        engine.run(in_engine.reload_base, str(newer.path), through)
        *tuned, untuned = engine.complete([*copies, None])
    assert_matches_base(newer, untuned)
    for adapter, answer in zip(adapters, tuned, strict=True):
        assert_matches_peft(replace(adapter, base=newer), answer)
