"""Which KV connectors adapters are served beside."""

from types import SimpleNamespace

import pytest

from vllm_lora_compat.engine.compat import package
from vllm_lora_compat.engine.core.connectors import connectors_of


def judged(name, has_salts=True, **fields):
    transfer = SimpleNamespace(kv_connector=name, **fields)
    found = connectors_of(SimpleNamespace(kv_transfer_config=transfer), has_salts)
    return (
        "refused" if found.cause else "salt" if found.needs_salt else "hashes" if found.is_lasting else "none"
    )


@pytest.fixture(autouse=True)
def release(monkeypatch):
    monkeypatch.setattr(package, "vllm_version", lambda: "0.36.0")


def test_each_kind(monkeypatch):
    assert [judged(name) for name in (None, "NixlConnector", "OffloadingConnector")] == [
        "none",
        "hashes",
        "hashes",
    ]
    assert judged("LMCacheMPConnector") == "salt"
    assert {judged(name) for name in ("LMCacheConnectorV1", "ExampleConnector", "Mine")} == {"refused"}
    assert judged("NixlConnector", kv_connector_module_path="mine") == "refused"
    assert judged("MooncakeConnector", has_salts=False) == "refused"
    monkeypatch.setattr(package, "vllm_version", lambda: "0.19.0")
    assert judged("LMCacheMPConnector") == "refused"
    monkeypatch.setenv("VLLM_LORA_COMPAT_KV_CONNECTORS", "Other, Mine")
    assert judged("Mine") == "salt"


@pytest.mark.parametrize(
    ("second", "verdict"), [("LMCacheMPConnector", "salt"), ("ExampleConnector", "refused")]
)
def test_several_connectors_are_as_safe_as_the_worst(second, verdict):
    several = {"connectors": [{"kv_connector": name} for name in ("NixlConnector", second)]}
    assert judged("MultiConnector", kv_connector_extra_config=several) == verdict
