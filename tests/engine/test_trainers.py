"""Beside trainers that embed the engine, and beside other plugins."""

import pytest
import torch
from safetensors.torch import save

from tests.support import in_engine, oracle, trainers
from tests.support.adapters import LINEAR, TABLES, train
from tests.support.machine import SMALL, STOCK
from tests.support.models import VOCABULARY, base_model
from tests.support.offline import EngineError, fresh_process, offline
from tests.support.oracle import PROMPT, assert_matches_base, assert_matches_peft


@pytest.fixture(scope="module")
def base():
    return base_model("qwen2")


@pytest.fixture(scope="module")
def with_tables(base):
    return train(base, target_modules=[*LINEAR, *TABLES], seed=1).without("base_layer")


@pytest.mark.parametrize("change", [trainers.replace_the_loader, trainers.replace_the_classes])
def test_a_trainers_own_loader_runs_once_and_none_of_its_factors_is_dropped(base, with_tables, change):
    compiled = train(base).renamed(r"^base_model\.model\.", r"\g<0>_orig_mod.")
    with fresh_process() as engine:
        engine.run(change)
        engine.run(in_engine.start, str(base.path), SMALL)
        with pytest.raises(EngineError, match=r"no-such-module.*layers\.7"):
            engine.run(trainers.hand_to_the_engine, 1, compiled.renamed(r"layers\.1\.", "layers.7.").path)
        with pytest.raises(EngineError, match=r"unsupported-method.*lora_bias"):
            engine.run(trainers.hand_to_the_engine, 4, compiled.with_config(lora_bias=True).path)
        for lora_id, adapter in ((2, compiled), (3, with_tables)):
            request = engine.run(trainers.hand_to_the_engine, lora_id, adapter.path)
            assert_matches_peft(adapter, *engine.complete([request], prompt_logprobs=1))
        for adapter in (with_tables, compiled):
            request = engine.run(trainers.hand_to_the_worker, 2, adapter.path)
            assert_matches_peft(adapter, *engine.complete([request]))
        assert_matches_base(base, *engine.complete([None]))
        assert engine.run(trainers.loaded_ids) == [1, 4, 2, 3, 2, 2]
        with pytest.raises(
            EngineError, match=r"a trainer's loader has read it, and its config cannot be checked"
        ):
            engine.run(trainers.hand_over_without_a_config, 5, compiled.path)


@pytest.fixture(scope="module")
def engine(base):
    with offline(base, {"VLLM_LORA_COMPAT_RESERVE": "dora", "VLLM_PLUGINS": "another,lora_compat"}) as engine:
        yield engine


@pytest.mark.parametrize(
    "fields",
    [
        ("peft_config", "lora_tensors"),
        pytest.param(("_peft_config", "_lora_tensors"), marks=pytest.mark.releases(">=0.35")),
    ],
)
def test_tensors_in_memory_take_the_same_path_as_files(engine, base, fields):
    for seed in (1, 2):
        adapter = train(base, use_dora=True, target_modules=[*LINEAR, "lm_head"], seed=seed)
        request = engine.run(trainers.hand_to_the_worker, 900, adapter.path, fields)
        assert_matches_peft(adapter, *engine.complete([request]))


@pytest.mark.releases(">0.5.4")
def test_vllm_plugins_can_leave_it_out_and_weights_keep_the_names_that_trainers_load_them_by(engine, base):
    with offline(base, {"VLLM_PLUGINS": "another"}) as stock:
        assert "vllm-lora-compat" not in stock.log() and "is active on vLLM" in engine.log()
        assert engine.run(in_engine.parameter_names) == stock.run(in_engine.parameter_names)


def with_new_embeddings(base):
    torch.manual_seed(0)
    rows = {name: 0.1 * torch.randn(4, 128) for name in ("input_embeddings", "output_embeddings")}
    adapter = train(base, target_modules=[*LINEAR, *TABLES]).without("base_layer")
    return adapter.with_file("new_embeddings.safetensors", save(rows))


@pytest.mark.releases("<0.12")
def test_new_embeddings_give_what_they_give_on_stock():
    base = base_model("llama")
    adapter = with_new_embeddings(base)
    answers = []
    for settings in (STOCK, {}):
        with offline(base, settings, max_logprobs=VOCABULARY + 4) as engine:
            answers += engine.complete([adapter], [PROMPT], max_tokens=1, logprobs=VOCABULARY + 4)
    (stock,), (ours,) = (answer.logprobs for answer in answers)
    assert ours == pytest.approx(stock, abs=1e-4) and ours[VOCABULARY + 3] > -20
    known = torch.tensor([ours[token] for token in range(VOCABULARY)]).log_softmax(0)
    assert (known - oracle.logits(adapter.oracle)[-1].log_softmax(0)).abs().max() < oracle.TOLERANCE


def test_new_embeddings_that_vllm_would_not_apply_are_refused(engine, base):
    with pytest.raises(EngineError, match=r"side-file.*new_embeddings"):
        engine.complete([with_new_embeddings(base)])
