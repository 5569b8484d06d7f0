"""What 0.1.0 offered. Each list may grow in the product, and none may lose an entry here."""

import dataclasses
import inspect
import os
from importlib import metadata

import pytest

import vllm_lora_compat
from tests.support.adapters import train
from tests.support.command import launch, report
from tests.support.machine import RELEASE, environment
from tests.support.models import base_model
from vllm_lora_compat import mappers, settings
from vllm_lora_compat.cli import main, tree
from vllm_lora_compat.cli.arguments import make_parser
from vllm_lora_compat.cli.verify import command as verify
from vllm_lora_compat.cli.verify import judging
from vllm_lora_compat.engine.frontend import metrics
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.engine.table import PATCHES
from vllm_lora_compat.plan.capacity.room import RESERVATIONS
from vllm_lora_compat.refusal import Code

CODES = """not-found bad-file bad-config unsupported-method not-reproducible side-file unknown-tensor
missing-tensor not-finite ambiguous no-such-module wrong-shape unsupported-layer tower classifier vocabulary
base-unreadable no-room too-large internal"""
PATCH_NAMES = """load layers start-up admission-v0 admission-v1 offline-batch prompt-logprobs http-status
reload-once metrics key-names declare-lora adapter-tokenizer qwen2.5-vl-import"""
RESERVATION_NAMES = "embedding-lora token-rows classifier dora norms bias tower projector tables"
SETTINGS = "RESERVE MODE REQUIRE DISABLE HOST_GIB DISK_GIB EXPECT"
CHECK_FIELDS = """adapter base holds stock refusal repairs extra_bytes_per_slot is_upper_bound serve warnings
checkpoints"""


def has(found, names):
    return set(found) >= set(names.split())


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_names():
    assert all(Code[code.upper().replace("-", "_")] == code for code in CODES.split())
    assert has((patch.name for patch in PATCHES), PATCH_NAMES)
    assert has(RESERVATIONS, RESERVATION_NAMES)
    assert has((name.removeprefix("VLLM_LORA_COMPAT_") for name in settings.NAMES), SETTINGS)
    assert has(settings.MODES, "exact partial audit")


def test_functions_and_classes():
    refusal = vllm_lora_compat.AdapterRefused("no-room", "why", "Remedy.", "name")
    assert isinstance(refusal, ValueError) and str(refusal).startswith("[lora-compat:no-room] ")
    assert (refusal.code, refusal.cause, refusal.remedy) == (Code.NO_ROOM, "why", "Remedy.")
    assert parameters(type(refusal))[:4] == ["code", "cause", "remedy", "adapter"]
    assert parameters(mappers.Mapper)[:4] == ["name", "renames", "model_types", "transposed"]
    assert mappers.Mapper("mine", (("^a", "b"),)).candidates("a.c") == ["b.c"]
    assert parameters(vllm_lora_compat.mix) == ["weights"] and parameters(
        vllm_lora_compat.adapter_status
    ) == ["llm"]
    assert parameters(tree.module_tree)[:2] == ["model", "adapter"]


def test_entry_points():
    ours = {(e.group, e.name): e.load() for e in metadata.distribution("vllm-lora-compat").entry_points}
    assert ours["vllm.general_plugins", "lora_compat"] is vllm_lora_compat.register
    assert ours["aphrodite.general_plugins", "lora_compat"] is vllm_lora_compat.register_aphrodite
    assert ours["console_scripts", "vllm-lora-compat"] is main
    assert mappers.ENTRY_POINT_GROUP == "vllm_lora_compat.mappers"


@pytest.mark.parametrize(
    "line",
    [
        "check a b --base m --engine-version 0.7.2 --trust-remote-code",
        "verify a --url u --model n --prompt p --prompt q --image i",
        "verify a --device cuda --base m --trust-remote-code",
        *(f"verify a --task {task}" for task in ("text", "image", "classify", "digits", "embed")),
        "layers m --adapter a",
        "status --url u",
        "doctor",
        "patch apply",
        "patch revert",
    ],
)
def test_flags(line):
    options = make_parser().parse_args([*line.split(), "--json"])
    assert options.json and options.command == line.split()[0]


def test_fields_and_exit_codes_of_check():
    good = train(base_model("qwen2"))
    status, data = report("check", good.path)
    assert status == 0 and has(data, "engine_version adapters") and has(data["adapters"][0], CHECK_FIELDS)
    assert has(data["adapters"][0]["stock"], "outcome parts")
    status, data = report("check", good.with_config(r="many").path)
    assert status == 1 and has(data["adapters"][0]["refusal"], "code cause remedy")
    status, data = report("check", os.devnull)
    assert status == 2 and has(data, "error")


def test_fields_and_exit_codes_of_verify():
    base, tuned = [[n] for n in range(6)], [[-n] for n in range(6)]
    reports = [
        verify._report(judging.judge(served, base, peft, base), "text", 6, "", None)
        for served, peft in ((tuned, tuned), (base, tuned), ([[9]] * 6, tuned), (base, base))
    ]
    outcomes = [(each.data["verdict"], each.status) for each in reports]
    assert outcomes == [("matches", 0), ("ignored", 1), ("differs", 1), ("cannot tell", 1)]
    assert has(reports[0].data, "verdict effect noise error task probes")


def test_fields_of_layers():
    assert has(dataclasses.asdict(tree.Tree([])), "rows nowhere why")
    assert has(dataclasses.asdict(tree.Row("", "")), "modules layer wrapper slot_layers keys")


def test_fields_of_doctor():
    status, data = launch(environment(), "doctor")
    assert status == 0 and has(data["patches"][0], "name state reason")
    assert has(data, "engine engine_version plugin_version mode will_load problems warnings patches")


@pytest.mark.skipif(RELEASE.release == (0, 5, 4), reason="it would revert the installed engine")
def test_fields_of_patch():
    status, data = report("patch", "revert")
    assert status == 0 and has(data, "message")


def test_metrics(monkeypatch):
    from prometheus_client import REGISTRY

    monkeypatch.setattr(this_process, "metrics", None)
    metrics._register()
    metrics.count_load("refused", "no-room")
    loads = "vllm:lora_compat_adapter_loads_total"
    assert REGISTRY.get_sample_value(loads, {"outcome": "refused", "code": "no-room"}) == 1
    for outcome in ("served", "partial"):
        assert REGISTRY.get_sample_value(loads, {"outcome": outcome, "code": ""}) == 0
    labels = {"version": vllm_lora_compat.__version__, "mode": "exact"}
    assert REGISTRY.get_sample_value("vllm:lora_compat_info", labels) == 1
    for collector in this_process.metrics:
        REGISTRY.unregister(collector)
