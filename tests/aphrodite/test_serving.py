"""The first founding failure, on the engine where it was reported."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.cpu_engine.installed import ENGINE
from tests.support.adapters import LINEAR, TABLES, WEIGHTS, train
from tests.support.machine import IS_OLD, STOCK
from tests.support.models import base_model, make_tokenizer
from tests.support.oracle import assert_matches_base, assert_matches_peft
from tests.support.server import DidNotStart, RequestFailed, serve

pytestmark = pytest.mark.skipif(ENGINE != "aphrodite", reason="needs aphrodite-engine")
COMMAND = (str(Path(sys.executable).with_name("aphrodite")), "run")


def with_tokenizer(adapter):
    """0.6.3's API process, which loads no plugin, fails on any adapter folder that has no tokenizer."""
    make_tokenizer().save_pretrained(adapter.path)
    return adapter


@pytest.fixture(scope="module")
def extracted():
    return with_tokenizer(train(base_model("qwen2"), target_modules=[*LINEAR, *TABLES]).without("base_layer"))


def test_stock_refuses_embedding_and_head_factors(extracted):
    with pytest.raises((RequestFailed, DidNotStart), match=r"^500|expected target modules"):
        with serve(extracted.base, static=[extracted], settings=STOCK, command=COMMAND) as server:
            server.complete(extracted)


def test_they_are_served_and_a_bad_adapter_is_survived(extracted):
    bad, dora = (
        extracted.with_file(WEIGHTS, b"damaged"),
        with_tokenizer(train(extracted.base, use_dora=True, r=24)),
    )
    static = [extracted, dora, bad] if IS_OLD else [extracted, dora]
    settings = {} if IS_OLD else {"APHRODITE_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(extracted.base, static=static, settings=settings, command=COMMAND) as server:
        with pytest.raises(RequestFailed, match=r"400.*lora-compat:bad-file"):
            server.complete(bad) if IS_OLD else server.load(bad)
        for adapter in (extracted, dora):
            assert_matches_peft(adapter, server.complete(adapter))
        assert_matches_base(extracted.base, server.complete())
        assert f"is active on Aphrodite {version('aphrodite-engine')}" in " ".join(server.log().split())
        assert (
            server.metric('aphrodite:lora_compat_adapter_loads_total{code="bad-file",outcome="refused"}') == 1
        )
