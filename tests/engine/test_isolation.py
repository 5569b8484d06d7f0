"""One tenant's values and files beside the other requests."""

import io
import math

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

from tests.support import beside, in_engine
from tests.support.adapters import LINEAR, TABLES, WEIGHTS, train
from tests.support.machine import RELEASE, reserve
from tests.support.methods import train_method
from tests.support.models import base_model
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import HALF_TOLERANCE, PROMPT, assert_matches_base, assert_matches_peft
from tests.support.server import RUN_TIME_LOADING, RequestFailed, serve


def with_value(adapter, part, value, where=0):
    def change(tensors):
        next(tensor for key, tensor in tensors.items() if part in key).view(-1)[where] = value

    return adapter.with_tensors(change)


@pytest.fixture(scope="module")
def base():
    return base_model("gemma")


@pytest.fixture(scope="module")
def engine(base):
    with offline(
        base, reserve("dora", "ia3", "norms"), dtype="float16", max_loras=3, enable_prefix_caching=True
    ) as engine:
        yield engine


@pytest.mark.releases(">=0.13")
def test_a_value_that_would_be_infinite_as_it_is_stored_is_refused(engine, base):
    tables, dora = train(base, target_modules=TABLES), train(base, use_dora=True)
    too_large = (
        3000 if RELEASE.release >= (0, 35) else 1e5
    )  # from then, Gemma's embedding scales its own rows
    for adapter, remedy in (
        (with_value(tables, "lora_embedding_B", too_large), "bfloat16"),
        (with_value(tables, "lm_head.lora_B", 2e38), "earlier checkpoint"),
        (with_value(dora, "q_proj.lora_B", 4e4), "bfloat16"),
        (with_value(dora, "magnitude", 1e6), "bfloat16"),
        (with_value(train(base, lora_bias=True), "lora_B.bias", 1e6), "bfloat16"),
        (with_value(train_method(base, "IA3"), "ia3_l", 1e6), "bfloat16"),
    ):
        with pytest.raises(EngineError, match=f"not-finite.*too large for float16.*{remedy}"):
            engine.run(in_engine.add, reference(adapter))


@pytest.mark.releases(">=0.13")
def test_an_adapter_that_overflows_on_its_input_harms_no_other_request(engine, base):
    sound = train(base, target_modules=[*LINEAR, *TABLES], lora_alpha=16)
    wild = with_value(
        with_value(sound, "lora_embedding_B", 1000, slice(None)), "lora_embedding_A", 1000, slice(None)
    )
    prompts, length = [PROMPT * 4] * 3, {"max_tokens": 4}
    own, *others = engine.complete([wild, sound, None], prompts, **length)
    assert not all(math.isfinite(value) for value in own.logprobs[0].values())
    engine.run(in_engine.remove, wild.id)
    for tuned, untuned in (others, engine.complete([sound, None], prompts[:2], **length)):
        assert_matches_peft(sound, tuned, HALF_TOLERANCE)
        assert_matches_base(base, untuned, HALF_TOLERANCE)
    assert len(engine.run(beside.filled_slots)) == 1


@pytest.mark.releases(">=0.7")
@pytest.mark.slow
def test_a_pickle_is_loaded_at_run_time_only_by_a_torch_that_it_cannot_escape():
    def as_pickle(adapter):
        torch.save(load_file(adapter.path / WEIGHTS), file := io.BytesIO())
        pickled = adapter.with_file("adapter_model.bin", file.getvalue())
        (pickled.path / WEIGHTS).unlink()
        return pickled

    named, strangers = (as_pickle(train(base_model("qwen2"), seed=seed)) for seed in (1, 2))
    with serve(named.base, static=[named], settings=RUN_TIME_LOADING) as server:
        assert_matches_peft(named, server.complete(named))
        if Version(torch.__version__).release < (2, 10):
            with pytest.raises(RequestFailed, match=r"400.*bad-file.*adapter_model\.bin is a pickle"):
                server.load(strangers)
        else:
            server.load(strangers)
            assert_matches_peft(strangers, server.complete(strangers))
    with offline(named.base) as engine:
        assert_matches_peft(strangers, *engine.complete([strangers]))
