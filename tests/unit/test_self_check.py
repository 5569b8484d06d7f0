"""What the self-check makes of the changes that it sees."""

from types import SimpleNamespace

import pytest
import torch

from vllm_lora_compat.engine.worker.startup.dummy_step import (
    NO_NUMBERS,
    NOT_FINITE,
    DummyStep,
    ExecutionMode,
    changes_of,
    fault_alone,
    fault_of,
)
from vllm_lora_compat.engine.worker.startup.self_check import _faults_in_model

USUAL = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
EFFECT = USUAL.flip(1)[0]


def seen(own=1.0, others=0.0, usual=USUAL, effect=EFFECT):
    """A step in which filling the slot adds these multiples of one effect to the two rows."""
    return usual, usual + torch.stack([own * effect, others * EFFECT])


def changes(**tensors):
    before = {name: usual for name, (usual, _) in tensors.items()}
    return changes_of(before, {name: moved for name, (_, moved) in tensors.items()}, before)


WORKS, IDLE, LEAKS, UNWRITTEN = seen(), seen(0), seen(1, 0.75), seen(usual=USUAL * torch.nan)


@pytest.mark.parametrize(
    ("reference", "actual", "fault"),
    [
        ({"output": WORKS}, {"output": seen(0.9, 0.1)}, ""),  # as with one FP8 scale for all rows
        ({"output": WORKS}, {"output": IDLE}, "has no effect"),
        ({"output": WORKS}, {"output": LEAKS}, "changes other requests"),
        ({"output": LEAKS}, {"output": LEAKS}, ""),  # the dummy requests share some state
        ({"output": IDLE}, {"output": IDLE}, ""),
        ({"query": WORKS, "output": IDLE}, {"output": IDLE}, ""),  # a full graph does not show the query
        ({"query": WORKS, "output": IDLE}, {"query": IDLE, "output": IDLE}, "has no effect"),
        ({"output": WORKS}, {"output": seen(-1)}, "has another effect"),
        ({"output": WORKS}, {"output": seen(2)}, "has another effect"),
        ({"output": WORKS}, {"output": seen(effect=EFFECT.roll(1))}, "has another effect"),
        ({"query": WORKS, "output": WORKS}, {"query": WORKS, "output": seen(-1)}, "has another effect"),
        ({"query": WORKS, "output": WORKS}, {"query": WORKS, "output": seen(effect=EFFECT.roll(1))}, ""),
        ({"output": WORKS}, {"output": seen(torch.nan)}, NOT_FINITE),
        ({"output": WORKS}, {"output": seen(1, torch.inf)}, NOT_FINITE),
        ({"output": seen(torch.nan)}, {"output": seen(torch.nan)}, NOT_FINITE),
        ({"output": WORKS}, {}, NO_NUMBERS),
        ({"output": WORKS}, {"output": UNWRITTEN}, NO_NUMBERS),
        ({"output": UNWRITTEN}, {"output": WORKS}, NO_NUMBERS),
        ({"query": WORKS, "output": UNWRITTEN}, {"query": WORKS, "output": UNWRITTEN}, ""),
    ],
)
def test_each_way_is_held_against_the_one_before(reference, actual, fault):
    assert fault_of(changes(**reference), changes(**actual)) == fault


@pytest.mark.parametrize(
    ("logits", "fault"),
    [
        (WORKS, ""),
        (IDLE, "has no effect"),
        (LEAKS, "changes other requests"),
        (seen(torch.nan), NOT_FINITE),
        (UNWRITTEN, NO_NUMBERS),
    ],
)
def test_the_head_must_show_in_its_own_logits(logits, fault):
    assert fault_alone(changes(logits=logits)) == fault


def test_drift_is_no_change():
    ones, moved = torch.ones(2, 4), torch.tensor([[3.0], [1.0]]).expand(2, 4)
    before = {"steady": ones, "drifting": ones}
    found = changes_of(before, dict.fromkeys(before, moved), before | {"drifting": ones * 2})
    assert {name: (each.own, each.others) for name, each in found.items()} == {
        "steady": (2, 0),
        "drifting": (0, 0),
    }


def test_what_attention_does_not_write_is_zero():
    """As on a GPU, where cross-attention skips a request that has no encoder input."""

    def attend_to_the_first_request(_layer, _query, _key, value, output):
        output[0] = value[0]

    step = DummyStep(SimpleNamespace(max_num_reqs=2, decode_query_len=1), manager=None)
    output = torch.full_like(USUAL, torch.nan)
    step._attend("attention", attend_to_the_first_request, None, USUAL, USUAL, USUAL, output=output)
    assert torch.equal(output[0], USUAL[0]) and not output[1].any()


def test_a_fault_names_the_first_mode_that_has_it():
    working, spoilt = changes(output=WORKS), changes(output=seen(torch.nan))
    by_mode = {
        ExecutionMode.EAGER: {"norms": working},
        ExecutionMode.COMPILED: {"norms": spoilt},
        ExecutionMode.REPLAYED: {"norms": spoilt},
    }
    assert _faults_in_model(by_mode) == {"norms": f"{NOT_FINITE} when the model is compiled"}
