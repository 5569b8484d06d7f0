from types import SimpleNamespace

from vllm_lora_compat.engine.ledger import Ledger
from vllm_lora_compat.engine.verdicts import Salts


def request(name, lora_id):
    return SimpleNamespace(lora_name=name, lora_int_id=lora_id)


def test_unchanged_files_keep_stocks_hashes_however_often_they_are_loaded():
    salts = Salts()
    assert [salts.of(request("a", lora_id), "v1") for lora_id in (1, 1, 2)] == ["", "", ""]


def test_other_weights_under_a_used_name_or_id_get_a_salt_of_their_own():
    salts = Salts()
    first = salts.of(request("a", 1), "v1")
    later = [salts.of(request("a", 2), "v2"), salts.of(request("b", 1), "v3")]
    assert len({first, *later}) == 3
    assert salts.of(request("a", 2), "v2") == later[0]


def test_weights_that_come_back_do_not_get_blocks_that_running_requests_filled_meanwhile():
    salts = Salts()
    assert len({salts.of(request("a", 1), stamp) for stamp in ("v1", "v2", "v1")}) == 3


def at(path, load_inplace=False):
    return SimpleNamespace(lora_name="a", lora_int_id=1, lora_path=path, load_inplace=load_inplace)


def test_a_request_from_before_a_reload_is_pointed_at_the_new_folder():
    ledger = Ledger()
    for request in (at("v1"), at("v2", True), at("v3", True)):
        ledger.loaded(request, is_new=True, is_awaited=False)
    assert [ledger.current(at(path)).lora_path for path in ("v1", "v2", "v3", "other")] == [
        *["v3"] * 3,
        "other",
    ]
    # Two reloads were done at admission. A third went straight to the core.
    assert [ledger.arrived(at("v2", True)) for _ in range(3)] == [at("v3"), at("v3"), at("v2", True)]
    ledger.removed(1)
    assert ledger.current(at("v1")) == at("v1")
