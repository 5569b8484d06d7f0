"""The diffs in patches/, each applied to a copy of the real wheel."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import machine
from tests.support.adapters import LANGUAGE, train
from tests.support.models import base_model, scratch
from tests.support.oracle import assert_matches_base, assert_matches_peft
from tests.support.server import API_SERVER, serve

FIXES = {"0.6.5": ("qwen2-vl", "qwen2_vl"), "0.7.2": ("qwen2.5-vl", "qwen2_5_vl")}
pytestmark = [pytest.mark.releases("==0.6.5", "==0.7.2"), pytest.mark.slow]


@pytest.fixture(scope="module")
def patched_path():
    def copy(source, target):
        shutil.copy2(source, target) if source.endswith((".py", ".pyc")) else Path(target).symlink_to(source)

    folder, release = scratch() / "patched", str(machine.RELEASE)
    shutil.copytree(Path(importlib.util.find_spec("vllm").origin).parent, folder / "vllm", copy_function=copy)
    diff = Path(__file__).parents[2] / "patches" / f"vllm-{release}-{FIXES[release][0]}.diff"
    subprocess.run(["patch", "-p1", "--fuzz=0", "--input", diff], cwd=folder, check=True)
    return f"{folder}{os.pathsep}{machine.environment()['PYTHONPATH']}"


@pytest.mark.parametrize("plugins", ["", "lora_compat"], ids=["alone", "with_the_plugin"])
def test_the_patched_engine_serves_the_adapter(patched_path, plugins):
    base = base_model(FIXES[str(machine.RELEASE)][1])
    adapter = train(base, target_modules=LANGUAGE)
    adapters = [adapter, adapter.renamed(r"model\.layers", "model.language_model.layers")]
    options = {"settings": {"PYTHONPATH": patched_path, "VLLM_PLUGINS": plugins}, "command": API_SERVER}
    with serve(base, "--disable-frontend-multiprocessing", static=adapters, **options) as server:
        for each in adapters:
            assert_matches_peft(each, server.describe_image(each))
        assert_matches_base(base, server.describe_image())
        assert ("is active on vLLM" in server.log()) == bool(plugins)
