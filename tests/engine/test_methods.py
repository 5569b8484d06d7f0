"""PEFT's other methods against PEFT, in batches with plain adapters and the base model."""

import pytest

from tests.support import kinds, methods
from tests.support.adapters import LINEAR, NORMS, train
from tests.support.machine import reserve
from tests.support.methods import train_method
from tests.support.models import base_model
from tests.support.offline import EngineError, offline

WORKERS = [
    1,
    pytest.param(2, marks=[pytest.mark.slow, pytest.mark.two_workers, pytest.mark.releases(">=0.35")]),
]


@pytest.mark.parametrize("workers", WORKERS)
def test_the_translated_methods(workers):
    base = base_model("qwen2")
    adapters = [train_method(base, case) for case in methods.TRANSLATED if methods.has(case)]
    adapters += [train_method(base, "LOKR"), train_method(base, "RANDLORA")] if workers > 1 else []
    with offline(base, reserve("none", *adapters), tensor_parallel_size=workers) as engine:
        kinds.assert_mixed_batch(engine, base, [*adapters, train(base), *adapters[:3]])


@pytest.mark.slow
@pytest.mark.releases(">=0.30")
def test_an_open_server_names_the_room_that_a_method_needs():
    base = base_model("llama")
    scaled = train_method(base, "IA3")
    with offline(base) as engine:
        with pytest.raises(EngineError, match=r"no-room.*RESERVE=ia3 "):
            engine.complete([scaled])
        with pytest.raises(EngineError, match=r"no-room.*OFT replaces whole weights"):
            engine.complete([train_method(base, "OFT")])
        kinds.assert_mixed_batch(engine, base, [train_method(base, "DELORA")])
    with offline(base, reserve("ia3")) as engine:
        kinds.assert_mixed_batch(engine, base, [scaled])


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_every_method_that_merges():
    base = base_model("qwen2")
    adapters = [train_method(base, case) for case in methods.MERGED]
    widest = train(base, target_modules=["embed_tokens"], modules_to_save=[*LINEAR, *NORMS, "lm_head"])
    options = {"max_lora_rank": 128, "max_cpu_loras": 64}
    with offline(base, reserve("bias", widest), **options) as engine:
        engine.patience = 900
        kinds.assert_mixed_batch(engine, base, [*adapters, train(base)])
        assert "OFT is served as 10 replaced weights" in engine.log()
