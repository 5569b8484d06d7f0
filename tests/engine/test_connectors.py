"""No store of KV blocks confuses two adapters, two versions, or an adapter and the base model."""

import shutil

import pytest

from tests.support import queueing
from tests.support.adapters import WEIGHTS, train
from tests.support.models import base_model
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import PROMPT, Completion, assert_matches_base, assert_matches_peft

pytestmark = pytest.mark.releases(">=0.35")
LONG_PROMPT = PROMPT * 14  # more than one block
SALTED = {"kv_connector": "SaltedStore", "kv_connector_module_path": "tests.support.salted_store"}


def with_store(base, folder, connector, settings=None):
    transfer = connector | {
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    return offline(base, settings, kv_transfer_config=transfer)


def ask(engine, adapter, salt=None):
    prompt = {"prompt_token_ids": LONG_PROMPT} | ({"cache_salt": salt} if salt else {})
    engine.run(queueing.queue, "only", prompt, reference(adapter), 2)
    while not (ended := engine.run(queueing.step)):
        pass
    return Completion(LONG_PROMPT, *ended["only"])


def test_a_store_that_is_keyed_by_salt_is_shared_by_equal_versions_alone(tmp_path):
    base = base_model("qwen3_shallow")
    old, new, other = (train(base, seed=seed) for seed in (1, 2, 3))
    adapter, vouched = old.copy(), {"VLLM_LORA_COMPAT_KV_CONNECTORS": "SaltedStore"}
    with with_store(base, tmp_path, SALTED, vouched) as engine:
        assert_matches_base(base, ask(engine, None))
        assert_matches_peft(old, ask(engine, adapter))
        stolen = engine.run(queueing.last_salt)
        assert_matches_base(base, ask(engine, None, stolen))
        assert_matches_peft(other, ask(engine, other))
        assert_matches_peft(other, ask(engine, other, "s" * 128))
    entries = len(list(tmp_path.iterdir()))
    with with_store(base, tmp_path, SALTED, vouched) as engine:
        assert_matches_peft(other, ask(engine, other))
        assert len(list(tmp_path.iterdir())) == entries
        shutil.copy(new.path / WEIGHTS, adapter.path)
        assert_matches_peft(new, ask(engine, adapter))


@pytest.mark.parametrize(
    ("connector", "cause"),
    [
        ({"kv_connector": "ExampleConnector"}, "keys its blocks by tokens alone"),
        pytest.param(SALTED, "add SaltedStore to VLLM_LORA_COMPAT_KV_CONNECTORS", marks=pytest.mark.slow),
    ],
)
def test_adapters_are_refused_beside_a_store_that_may_know_only_tokens(tmp_path, connector, cause):
    base = base_model("qwen3_shallow")
    with with_store(base, tmp_path, connector) as engine:
        with pytest.raises(EngineError, match=f"kv-connector.*{cause}"):
            engine.complete([train(base)])
        assert_matches_base(base, ask(engine, None))
