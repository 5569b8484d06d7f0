"""A pooler whose layers see every token, and whose head is tied to the embedding."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.support.adapters import train
from tests.support.machine import reserve
from tests.support.models import base_model
from tests.support.offline import EngineError, offline
from tests.support.oracle import EFFECT, PROMPT, TOLERANCE, logits

pytestmark = [pytest.mark.releases(">=0.13"), pytest.mark.slow]
SPLADE = {"runner": "pooling", "hf_overrides": {"architectures": ["BertSpladeSparseEmbeddingModel"]}}


def sparse(model):
    return logits(model, PROMPT).relu().log1p().amax(0)


@pytest.mark.parametrize("disabled", ["", "probe"])
def test_its_head_and_the_tied_embedding_are_refused_and_the_rest_is_exact(tmp_path, disabled):
    base = base_model("bert_masked")
    base = replace(base, path=shutil.copytree(base.path, tmp_path / "base"))
    weights = {key: tensor.clone() for key, tensor in base.load().state_dict().items()}
    save_file(weights, base.path / "model.safetensors", {"format": "pt"})  # vLLM needs the tied ones too
    sound = train(base, target_modules=["query", "value"], lora_alpha=64)
    dense = train(base, target_modules=["query", "dense"])
    rows = train(base, target_modules=["query"], trainable_token_indices=[17, 45])
    settings = reserve("tables") | {"VLLM_LORA_COMPAT_DISABLE": disabled}
    with offline(base, settings, max_model_len=64, **SPLADE) as engine:
        for adapter, cause in ((dense, "rows cannot be matched"), (rows, "tied to mlm_head.decoder")):
            with pytest.raises(EngineError, match=f"unsupported-layer.*{cause}"):
                engine.pool("embed", [adapter])
        tuned, plain = map(torch.as_tensor, engine.pool("embed", [sound, None]))
    assert (tuned - sparse(sound.oracle)).abs().max() < TOLERANCE
    assert (plain - sparse(base.load())).abs().max() < TOLERANCE
    assert (tuned - plain).abs().max() > EFFECT * TOLERANCE
