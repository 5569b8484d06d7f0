"""The gate and the patcher, on a small module of their own."""

import subprocess
import sys
from dataclasses import replace

import pytest

from vllm_lora_compat.engine.gate import decide
from vllm_lora_compat.engine.patching import Applied, Patch, Target
from vllm_lora_compat.engine.releases import Range


class Engine:
    def load(self, request):
        return request


def patch(name, releases, attribute="load", parameters=("request",), **options):
    target = Target(
        (f"{__name__}:Engine.{attribute}",), lambda old: lambda self, x: old(self, x) + name, parameters
    )
    return Patch(name, (target,), releases, "why", "upstream", **options)


TABLE = [
    patch("always", Range()),
    patch("once", Range("0.7.2", "0.7.2")),
    patch("gone", Range("0.35.0"), "absent"),
]


def chosen(version, table=TABLE, disabled=()):
    return [patch.name for patch in decide(version, table, disabled).chosen]


@pytest.mark.parametrize("version", ["0.7.2", "0.7.2.post1", "0.7.2rc1", "0.7.2+cpu"])
def test_variants_of_a_release_are_that_release(version):
    assert chosen(version) == ["always", "once"]
    assert not decide(version, TABLE).warning


@pytest.mark.parametrize("version", ["0.5.4", "0.7.1", "0.7.3"])
def test_a_fix_is_off_outside_its_range(version):
    assert chosen(version) == ["always"]


@pytest.mark.parametrize("version", ["0.8.5.dev2456+g1", "dev", "99.0.0", "0.35.0"])
def test_a_number_that_cannot_be_trusted_leaves_the_choice_to_the_probes(version):
    assert chosen(version) == ["always", "once"]
    assert "probing" in decide(version, TABLE).warning


def test_a_changed_signature_fails_the_probe():
    assert chosen("99.0.0", [TABLE[0], patch("moved", Range(), parameters=("other",))]) == ["always"]


def test_the_plugin_stays_off_when_a_patch_that_it_needs_is_missing():
    table = [replace(TABLE[0], needs=("job",)), replace(TABLE[1], duty="job")]
    assert chosen("0.7.2", table) == ["always", "once"]
    assert chosen("0.7.1", table) == chosen("0.7.2", table, ["once"]) == []
    assert "always cannot work without job (once: only for 0.7.2)" in decide("0.7.1", table).failure


def test_patches_come_off_again():
    applied = Applied(TABLE[:2])
    assert Engine().load(">") == ">alwaysonce"
    applied.undo()
    assert Engine().load(">") == ">"


def test_patching_is_all_or_nothing():
    with pytest.raises(LookupError):
        Applied(TABLE)
    assert Engine().load(">") == ">"


def test_the_entry_point_and_the_command_import_neither_torch_nor_vllm():
    code = "import sys, vllm_lora_compat.cli; print({'torch', 'vllm'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
