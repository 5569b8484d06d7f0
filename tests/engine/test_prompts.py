"""Virtual tokens and activated LoRA, against PEFT, with the prefix cache on."""

import random

import pytest

from tests.support import in_engine, kinds, methods
from tests.support.adapters import NORMS, train
from tests.support.machine import reserve
from tests.support.methods import train_method
from tests.support.models import VOCABULARY, base_model
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import PROMPT, assert_matches_base, assert_matches_peft
from tests.support.server import FORKED, RUN_TIME_LOADING, RequestFailed, serve

has_hooks = pytest.mark.releases(">=0.34")
INVOCATION = [301, 45]
CONTEXT = random.Random(0).choices(range(100, 250), k=70)
OPTIONS = {"enable_prefix_caching": True, "block_size": 32, "max_num_batched_tokens": 48, "max_loras": 3}
OPTIONS |= {"kv_events_config": {"enable_kv_cache_events": True, "publisher": "null"}}
WORKERS = [
    1,
    pytest.param(2, marks=[pytest.mark.slow, pytest.mark.two_workers, pytest.mark.releases(">=0.35")]),
]


def activated(base, **fields):
    return train(base, task_type="CAUSAL_LM", alora_invocation_tokens=INVOCATION, **fields)


@pytest.fixture(scope="module", params=WORKERS)
def served(request):
    base = base_model("qwen2")
    adapters = [train_method(base, case, spread=2) for case in methods.PROMPTS]
    with offline(base, reserve(*adapters), tensor_parallel_size=request.param, **OPTIONS) as engine:
        yield engine, base, adapters


@has_hooks
def test_they_share_batches_and_show_in_no_prompt_logprobs(served):
    engine, base, adapters = served
    for prompt_logprobs in (1, None, None):  # the last is answered from the cache
        batch = [*adapters, activated(base), train(base)]
        kinds.assert_mixed_batch(
            engine, base, batch, prompt=CONTEXT + PROMPT, prompt_logprobs=prompt_logprobs
        )
    (answer,) = engine.complete(adapters[:1], prompt_logprobs=1)
    assert len(answer.logprobs) == len(PROMPT) - 1 + len(answer.tokens)


@has_hooks
def test_virtual_tokens_count_against_the_length_and_cannot_be_typed(served):
    engine, _, (adapter, _) = served
    (answer,) = engine.complete([adapter], [[17] * 232], max_tokens=20)
    assert len(answer.tokens) == 256 - 232 - 21
    assert_matches_peft(adapter, answer)
    with pytest.raises(EngineError, match="235 tokens and the adapter's 21 virtual ones"):
        engine.complete([adapter], [[17] * 235])
    with pytest.raises(EngineError, match="vocabulary"):
        engine.complete([adapter], [[17, VOCABULARY]])


@has_hooks
def test_the_blocks_before_the_invocation_are_the_base_models(served):
    engine, base, _ = served
    adapter, context = activated(base, seed=1), CONTEXT[::-1]

    def cached(model, prompt):
        return engine.run(in_engine.cached_tokens, prompt, reference(model))

    once = context + PROMPT + CONTEXT
    assert [cached(None, context), cached(adapter, once), cached(train(base), once)] == [0, 64, 0]
    assert [cached(adapter, once), cached(None, once)] == [128, 64]
    # A later invocation turns the first into plain text, so the blocks that followed it no longer hold.
    twice = once + PROMPT
    for prompt in (twice, once, twice):
        assert_matches_peft(adapter, *engine.complete([adapter], [prompt]))
        assert_matches_base(base, *engine.complete([None], [prompt]))
    assert_matches_base(base, *engine.complete([adapter], [context]))
    replaced = activated(base, seed=2)
    engine.run(in_engine.reload, (adapter.name, adapter.id, str(replaced.path)))
    again = (adapter.name, adapter.id, str(replaced.path))
    assert cached(again, context + PROMPT) == 64
    assert_matches_peft(replaced, *engine.complete([again], [once]))


@has_hooks
def test_a_full_batch_of_split_requests_and_a_forged_mark(served):
    engine, base, _ = served
    adapter, plain = activated(base, seed=3), train(base, seed=4)
    for answer in engine.complete([adapter] * 8, [[17 + index, *INVOCATION, 9] for index in range(8)]):
        assert_matches_peft(adapter, answer)
    assert_matches_peft(plain, *engine.complete([plain], extra_args={"lora_compat_first": "9"}))
    with pytest.raises(EngineError, match="only as plain factors"):
        engine.complete([activated(base, modules_to_save=NORMS)])


@has_hooks
@pytest.mark.slow
def test_over_http_on_a_model_that_scales_its_embedding():
    base = base_model("gemma2")
    adapter, other = train_method(base, "PROMPT_TUNING", spread=20), activated(base, spread=2)
    with serve(base, static=[adapter, other], settings=RUN_TIME_LOADING, command=FORKED) as server:
        for each in (adapter, other):
            assert_matches_peft(each, server.complete(each))
        reply = server.call(
            "/v1/completions",
            model=adapter.name,
            prompt="Hello",
            echo=True,
            logprobs=1,
            n=2,
            return_tokens_as_token_ids=False,
        )
        assert reply["usage"]["prompt_tokens"] == 5
        assert all(each["logprobs"]["tokens"][:5] == list("Hello") for each in reply["choices"])
        with pytest.raises(RequestFailed, match=r"400.*virtual"):
            server.call("/v1/completions", model=adapter.name, prompt=[17] * 240, max_tokens=1)


@has_hooks
@pytest.mark.slow
def test_an_invocation_is_refused_where_graphs_are_chosen_by_the_requests_adapters():
    base = base_model("qwen2")
    with (
        offline(base, specialize_active_lora=True) as engine,
        pytest.raises(EngineError, match="--specialize"),
    ):
        engine.complete([activated(base)])


@pytest.mark.releases("<0.34")
def test_earlier_releases_name_the_first_that_serves_them():
    base = base_model("qwen2")
    plain = train(base)
    marked = plain.with_config(task_type="CAUSAL_LM", alora_invocation_tokens=INVOCATION)
    with offline(base) as engine:
        for adapter in (train_method(base, "PROMPT_TUNING"), marked):
            with pytest.raises(EngineError, match=r"unsupported-method.*vLLM 0\.34\.0 or later"):
                engine.complete([adapter])
        assert_matches_peft(plain, *engine.complete([plain]))
