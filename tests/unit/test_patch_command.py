"""`vllm-lora-compat patch`, on an installation of the test's own making."""

import os

import pytest

from vllm_lora_compat.cli import main

STOCK = "from .version import __commit__, __version__\n\n__all__ = [\n]\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version, source=STOCK):
        for folder in ("vllm", "vllm-0.dist-info"):
            (tmp_path / folder).mkdir()
        (tmp_path / "vllm-0.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        (tmp_path / "vllm" / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path / "vllm" / "__init__.py"

    return install


def test_apply_and_revert_are_safe_to_repeat(install):
    source = install("0.5.4+cu118")
    assert main(["patch", "apply"]) == main(["patch", "apply"]) == 0
    assert source.read_text().count("entry_points") == 1
    assert main(["patch", "revert"]) == main(["patch", "revert"]) == 0
    assert source.read_text() == STOCK


def test_a_file_shared_with_the_installers_cache_is_left_alone(install, tmp_path):
    os.link(install("0.5.4"), tmp_path / "cached")
    assert main(["patch", "apply"]) == 0
    assert (tmp_path / "cached").read_text() == STOCK


@pytest.mark.parametrize(
    ("version", "source", "code", "message"),
    [
        ("0.6.5", STOCK, 0, "loads plugins itself"),
        ("0.5.3", STOCK, 1, "Upgrade"),
        ("0.5.4", "pass\n", 1, "by hand"),
    ],
)
def test_other_installations_are_not_changed(install, capsys, version, source, code, message):
    path = install(version, source)
    assert main(["patch", "apply"]) == code
    assert message in "".join(capsys.readouterr())
    assert path.read_text() == source
