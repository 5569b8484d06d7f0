"""Which hub is asked for an adapter's id, and when."""

import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

from vllm_lora_compat.engine import reading
from vllm_lora_compat.refusal import AdapterRefused


def test_verls_placeholder_is_looked_for_only_in_the_cache(monkeypatch):
    def download(repository, **options):
        asked.append((repository, options.get("local_files_only")))
        raise FileNotFoundError

    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(AdapterRefused, match="not-found"):
        reading.folder_of("123", "simon_lora_path")
    assert asked == [("simon_lora_path", True)]


def test_a_subfolder_comes_from_modelscope_where_vllm_uses_that(monkeypatch, tmp_path):
    def snapshot_download(model_id, revision, allow_patterns, ignore_patterns):
        assert (model_id, revision) == ("org/run", "v2")
        assert "step-5/adapter_config.json" in allow_patterns and "step-5/optimizer.*" in ignore_patterns
        return str(tmp_path)

    (tmp_path / "step-5").mkdir()
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    hub = SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", hub)
    assert reading.folder_of("mine", "org/run/step-5@v2") == tmp_path / "step-5"
