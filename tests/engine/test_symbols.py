"""The symbol table against the real engine, and the gate when any one symbol is gone."""

import subprocess
import sys

import pytest

from tests.support import removing
from tests.support.machine import RELEASE, environment
from tests.support.offline import fresh_process
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.releases import NEWEST


@pytest.fixture(scope="module")
def process():
    with fresh_process() as process:
        yield process


def test_each_symbol_is_where_the_table_says_and_nowhere_else(process):
    assert process.run(removing.misplaced) == []


@pytest.mark.slow
@pytest.mark.parametrize("version", [str(RELEASE), *["99.0.0"] * (RELEASE >= NEWEST)])
def test_without_any_one_symbol_the_plugin_stays_off_or_drops_only_its_patches(process, version):
    (whole, complaints), outcomes = process.run(removing.decisions_without_each, version)
    assert not complaints and len(outcomes) > 50
    for name, (place, users, chosen, said) in outcomes.items():
        if symbols.ALL[name].is_optional:  # a release that was tested without it needs no warning
            assert chosen in (whole, []) and (place in said or version == str(RELEASE)), name
        else:
            assert chosen in ([], [patch for patch in whole if patch not in users]), name
            assert place in said, name


@pytest.mark.releases(">=0.15")
@pytest.mark.parametrize("name", ["ADAPTER_PATH", "WEIGHTS", "_RUNNER_MIXIN", "_GPU_LOGPROBS"])
def test_the_log_names_what_keeps_the_plugin_off(process, name):
    assert process.run(removing.activate_without, name) == {"settings"}
    last = [line for line in process.log().splitlines() if "vllm-lora-compat is off" in line][-1]
    assert getattr(symbols, name).place_in(RELEASE) in last


_LOOK_UP_EVERYTHING = """
import torch, vllm.engine.arg_utils, vllm_lora_compat
from vllm_lora_compat.engine.compat import symbols

def devices():
    return torch.Event, torch.cuda.Stream, torch.cuda.current_stream, torch.Tensor.pin_memory

before = devices()
vllm_lora_compat.register()
assert sum(symbol.exists() for symbol in symbols.ALL.values()) > 100
assert devices() == before
"""


@pytest.mark.releases(">=0.13")
def test_looking_for_symbols_leaves_torchs_cuda_functions_alone():
    """Some of vLLM's modules for the CPU replace them on import, so this runs without the stand-ins."""
    subprocess.run(
        [sys.executable, "-c", _LOOK_UP_EVERYTHING], env=environment() | {"PYTHONPATH": ""}, check=True
    )
