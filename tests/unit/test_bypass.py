"""Finding the layers that a model uses without calling them, where a slot layer would have no effect."""

import pytest
from torch import nn

from vllm_lora_compat.engine.worker.model.bypass import is_bypassed, other_forwards

LAYERS = ("called", "read", "described", "handed_on", "native", "loaded")


def fused(x, *_):
    return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        for name in LAYERS:
            self.add_module(name, nn.Linear(2, 2))

    def forward(self, x):
        x = self.called(x.to(self.described.weight.dtype)) @ self.read.weight
        return self.native.forward_native(fused(x, self.handed_on))

    def load_weights(self, weight):
        self.loaded.weight.copy_(weight)


@pytest.fixture
def model():
    return nn.ModuleDict({"layers": nn.ModuleList([Block()])})


@pytest.mark.parametrize(("is_norm", "expected"), [(False, ["read"]), (True, ["read", "handed_on"])])
def test_a_weight_that_is_read_while_the_model_runs_is_found(model, is_norm, expected):
    assert [name for name in LAYERS if is_bypassed(model, f"layers.0.{name}", is_norm)] == expected


def test_a_call_past_forward_is_found(model):
    found = {name: other_forwards(model, f"layers.0.{name}") for name in LAYERS}
    assert found == dict.fromkeys(LAYERS, frozenset()) | {"native": {"forward_native"}}
