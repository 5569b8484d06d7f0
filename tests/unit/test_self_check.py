"""What the self-check makes of the changes that it sees."""

import pytest
import torch

from vllm_lora_compat.engine.worker.self_check import Change, changes_of, fault_of

WORKS, IDLE, LEAKS = Change(4.0, 0.0), Change(0.0, 0.0), Change(4.0, 3.0)


@pytest.mark.parametrize(
    ("reference", "actual", "fault"),
    [
        ({"output": WORKS}, {"output": Change(3.0, 0.3)}, ""),  # as with one FP8 scale for all rows
        ({"output": WORKS}, {"output": IDLE}, "has no effect"),
        ({"output": WORKS}, {"output": LEAKS}, "changes other requests"),
        ({"output": LEAKS}, {"output": LEAKS}, ""),  # the dummy requests share some state
        ({"output": IDLE}, {"output": IDLE}, ""),
        ({"output": IDLE, "query": WORKS}, {"output": IDLE}, ""),  # a full graph does not show the query
        ({"output": IDLE, "query": WORKS}, {"output": IDLE, "query": IDLE}, "has no effect"),
        ({"output": WORKS}, {}, ""),
    ],
)
def test_each_way_is_held_against_the_one_before(reference, actual, fault):
    assert fault_of(reference, actual) == fault


def test_drift_and_unwritten_memory_are_no_change():
    ones, moved = torch.ones(2, 4), torch.tensor([[3.0], [1.0]]).expand(2, 4)
    before = {"steady": ones, "drifting": ones, "unwritten": ones * torch.nan}
    after = before | {"drifting": ones * 2}
    assert changes_of(before, dict.fromkeys(before, moved), after) == {
        "steady": Change(2, 0),
        "drifting": Change(0, 0),
    }
