"""The log and `check` count modules as the adapter's file does."""

import pytest
import torch

from tests.unit.test_planning import ATTENTION, EXPERTS, QKV, base_tensor, describe, factors, plan
from vllm_lora_compat.plan.capacity.room import Room, fit_to_room
from vllm_lora_compat.plan.description import Kind, ServedModule
from vllm_lora_compat.refusal import Findings

ROWS = {"q_proj": 128, "k_proj": 64, "v_proj": 64}
TABLE = "model.embed_tokens.weight"


def unfused():
    model = describe()
    del model.modules[QKV], model.targets[QKV]
    for name, rows in ROWS.items():
        model.add(ServedModule(ATTENTION + name, Kind.LINEAR, (rows, 128), has_bias=True))
    return model


def attention(*names):
    return {key: value for name in names for key, value in factors(ATTENTION + name, ROWS[name]).items()}


def untrained(module, outputs):
    return factors(module, outputs) | {f"{module}.lora_B.weight": torch.zeros(outputs, 2)}


CASES = {
    "low-rank factors (3 linear layers)": lambda: attention(*ROWS),
    "low-rank factors (3 linear layers), scales or biases (2 linear layers)": lambda: (
        attention(*ROWS) | {f"{ATTENTION}{name}.bias": torch.randn(64) for name in ("k_proj", "v_proj")}
    ),
    "low-rank factors (1 linear layer), replaced rows (2 linear layers)": lambda: (
        {f"{ATTENTION}{name}.weight": torch.randn(64, 128) for name in ("k_proj", "v_proj")}
        | attention("q_proj")
    ),
    "low-rank factors (2 linear layers); 2 saved modules change nothing": lambda: (
        attention("q_proj", "v_proj") | untrained(ATTENTION + "k_proj", 64) | {TABLE: base_tensor(TABLE)}
    ),
    "low-rank factors (2 expert layers, 1 linear layer); 1 saved module changes nothing": lambda: (
        attention("q_proj")
        | factors(f"{EXPERTS}.0.up_proj", 48)
        | factors(f"{EXPERTS}.1.up_proj", 48)
        | untrained(f"{EXPERTS}.2.up_proj", 48)
    ),
    "low-rank factors (2 expert stacks)": lambda: (
        factors(f"{EXPERTS}.base_layer", 96, rank=6) | factors(EXPERTS, 128, 48, rank=6)
    ),
    "replaced weights (1 norm); 1 saved module runs on another pipeline stage": lambda: (
        {"model.norm.weight": torch.randn(128)} | factors("model.layers.1.mlp.up_proj", 8)
    ),
    "a resized vocabulary (390 tokens)": lambda: {TABLE: base_tensor(TABLE)[:390]},
}


@pytest.mark.parametrize("expected", CASES)
def test_fusing_does_not_change_the_counts(expected):
    for model in (describe(), describe(slices=(256,), expert_slices=2), unfused()):
        assert plan(CASES[expected](), model).summary(model) == expected


def test_what_does_not_fit_is_not_counted():
    model = describe()
    result = plan(attention(*ROWS) | {"model.norm.weight": torch.randn(128)}, model)
    room = Room({key: size for key, size in result.needs().items() if key[0] != QKV})
    fit_to_room(result, model, room, Findings())
    assert result.summary(model) == "replaced weights (1 norm)"


def test_a_table_is_counted_by_the_stage_that_runs_it():
    model = describe()
    model.modules["lm_head"].is_local = False
    assert plan(factors("lm_head", 400), model).summary(model) == (
        "no change to this worker's modules; 1 saved module runs on another pipeline stage"
    )
