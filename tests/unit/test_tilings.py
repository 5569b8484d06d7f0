"""The LoRA kernels compile for each supported chip, within its shared memory. ALL_TILINGS=1 tries all."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from tests.support.chips import SHARED_KIB

CASES = [
    (80, 64, 8, "float16", ""),
    (89, 64, 32, "bfloat16", ""),
    (90, 16, 8, "bfloat16", ""),
    (100, 8, 1, "bfloat16", ""),
    (89, 1, 3, "float16", "invariant"),
]
if os.environ.get("ALL_TILINGS"):
    CASES = list(
        itertools.product(SHARED_KIB, (1, 8, 16, 32, 64), (1, 2, 8, 32), ("bfloat16",), ("", "invariant"))
    )
    CASES += itertools.product(SHARED_KIB, (1, 8, 16, 32, 64), (8,), ("float16",), ("",))


@pytest.mark.parametrize(("chip", "rank", "slots", "dtype", "mode"), CASES)
def test_every_tiling_fits_the_chip_and_is_compiled_at_start_up(chip, rank, slots, dtype, mode):
    line = [sys.executable, "-m", "tests.support.chips", str(chip), str(rank), str(slots), dtype, mode]
    found = json.loads(subprocess.check_output(line, env=os.environ | {"TRITON_INTERPRET": "0"}))
    assert 0 < found["kib"] <= SHARED_KIB[chip]
    assert found["compiled_later"] == 0
    if chip == 90:  # where they were timed
        assert found["is_tuned"]
