"""Models that use, share or load their weights in ways that names and flags do not show."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import in_engine, planting
from tests.support.adapters import ATTENTION, LINEAR, NORMS, train
from tests.support.machine import FORK, reserve
from tests.support.models import Base, base_model
from tests.support.offline import EngineError, offline, planted, reference
from tests.support.oracle import EFFECT, TOLERANCE, assert_matches_base, assert_matches_peft, logits


def assert_exact(engine, adapters, **sampling):
    first, *answers = engine.complete([None, *adapters], **sampling)
    assert_matches_base(adapters[0].base, first)
    for adapter, answer in zip(adapters, answers, strict=True):
        assert_matches_peft(adapter, answer)


@pytest.mark.releases(">=0.34")
def test_a_norm_with_several_rows_for_each_token():
    adapter = train(
        base_model("gemma4"), target_modules=["q_proj"], modules_to_save=["per_layer_projection_norm"]
    )
    with offline(adapter.base, reserve(adapter)) as engine:
        assert_exact(engine, [adapter])


@pytest.mark.releases(">=0.34")
def test_plain_lora_is_refused_on_a_layer_that_is_not_called_or_gets_other_rows():
    base = base_model("qwen3")
    with planted(planting.use_layers_oddly, base) as engine:
        for module, cause in (
            ("down_proj", "does not call this layer"),
            ("up_proj", "rows cannot be matched"),
        ):
            with pytest.raises(EngineError, match=f"unsupported-layer.*{cause}"):
                engine.run(in_engine.add, reference(train(base, target_modules=[module])))
        assert_exact(engine, [train(base, target_modules=ATTENTION)])


@pytest.mark.slow
@pytest.mark.releases(">=0.34")
def test_a_probe_that_fails_is_a_warning():
    base = base_model("qwen3")
    adapters = [train(base), train(base, use_dora=True, modules_to_save=NORMS)]
    with planted(planting.fail_when_probed, base, reserve(*adapters)) as engine:
        assert "could not run this model" in engine.log() and "no kernel for this size" in engine.log()
        assert_exact(engine, adapters)


@pytest.mark.releases(">=0.10")
@pytest.mark.parametrize(
    "workers", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.releases(">=0.34")])]
)
def test_rows_that_the_loader_reorders_are_followed_and_columns_refused(workers):
    base, rows = base_model("qwen3"), ["gate_proj", "up_proj"]
    adapters = [train(base, target_modules=rows), train(base, target_modules=rows, use_dora=True, seed=1)]
    settings = reserve(*adapters) | FORK
    with planted(
        planting.reorder_channels_at_loading, base, settings, tensor_parallel_size=workers
    ) as engine:
        assert_exact(engine, adapters)
        with pytest.raises(EngineError, match=r"down_proj: the engine reorders the values"):
            engine.run(in_engine.add, reference(train(base)))


@pytest.mark.releases(">=0.29")
def test_tables_are_tied_though_the_checkpoint_holds_both(tmp_path):
    tied = base_model("qwen2_tied")
    base = Base(shutil.copytree(tied.path, tmp_path / "base"), tied.model_class)
    save_file({k: v.clone() for k, v in tied.load().state_dict().items()}, base.path / "model.safetensors")
    adapter = train(base, target_modules=["q_proj"], trainable_token_indices=list(range(200, 400)))
    with offline(base) as engine:
        assert_exact(engine, [adapter])


@pytest.mark.slow
@pytest.mark.releases(">=0.10.2")
def test_a_classifier_that_was_cut_from_the_head_follows_the_head():
    base, no, yes = base_model("qwen3_tied"), 300, 310
    adapters = [
        train(base, target_modules=["q_proj"], trainable_token_indices=[no, yes]),
        train(base, target_modules=[*LINEAR, "lm_head"], seed=1),
        train(base, target_modules=["q_proj"], modules_to_save=["lm_head"], seed=2),
    ]
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": [f"<unused{no}>", f"<unused{yes}>"],
        "is_original_qwen3_reranker": True,
    }
    with offline(base, runner="pooling", hf_overrides=overrides) as engine:
        scores = torch.tensor(engine.pool("classify", [None, *adapters])).flatten()
    models = [base.load(), *(adapter.oracle for adapter in adapters)]
    expected = torch.cat([logits(model)[-1, [no, yes]].diff() for model in models])
    torch.testing.assert_close(scores, expected, atol=TOLERANCE, rtol=0)
    assert (expected[1:] - expected[0]).abs().min() > EFFECT * TOLERANCE
