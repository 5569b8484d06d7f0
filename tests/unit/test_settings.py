"""The environment variables, as people write them."""

import pytest

from vllm_lora_compat import settings


@pytest.fixture(autouse=True)
def _unset(monkeypatch):
    for name in (*settings.NAMES, *settings.unknown_variables()):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("value", "is_yes"),
    [
        *((value, True) for value in ("1", "true", "True", "yes", "YES", "y", "Y", "on", " On ")),
        *((value, False) for value in ("", "0", "false", "FALSE", "no", "No", "n", "off", "OFF")),
    ],
)
def test_the_usual_spellings_of_yes_and_no(monkeypatch, value, is_yes):
    monkeypatch.setenv(settings.REQUIRE, value)
    monkeypatch.setenv(settings.DISABLE, value)
    assert (settings.required(), settings.disabled()) == (is_yes, ["all"] * is_yes)
    assert not settings.problems()


def test_letter_case_matters_only_in_paths(monkeypatch):
    monkeypatch.setenv(settings.DISABLE, "ALL, Layers,Nothing")
    monkeypatch.setenv(settings.MODE, "Audit")
    monkeypatch.setenv(settings.RESERVE, "/Adapters/One")
    assert settings.disabled() == ["all", "layers", "nothing"]
    assert (settings.mode(), settings.is_audit(), settings.reserve()) == ("audit", True, ["/Adapters/One"])


def test_every_value_that_means_nothing_is_named(monkeypatch):
    for name in (settings.MODE, settings.REQUIRE, settings.HOST_GIB):
        monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=r"VLLM_LORA_COMPAT_REQUIRE is 'maybe'; .*1/0, true/false, yes/no"):
        settings.required()
    assert [problem.partition(";")[0] for problem in settings.problems()] == [
        f"VLLM_LORA_COMPAT_{name} is 'maybe'" for name in ("MODE", "REQUIRE", "HOST_GIB")
    ]


def test_misspelt_variables_are_named(monkeypatch):
    for name in ("VLLM_LORA_COMPAT_REQUIRED", "vllm_lora_compat_mode", settings.REQUIRE, "VLLM_OTHER"):
        monkeypatch.setenv(name, "1")
    assert settings.unknown_variables() == ["VLLM_LORA_COMPAT_REQUIRED", "vllm_lora_compat_mode"]


@pytest.mark.parametrize("value", ["0", "1", " 1 ", "2", "true", "TRUE", "yes", "on"])
def test_the_engines_variables_are_read_as_it_reads_them(monkeypatch, value):
    known = pytest.importorskip("vllm.envs").environment_variables
    switch, number = "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_MLA_DISABLE"
    monkeypatch.setenv(switch, value)
    monkeypatch.setenv(number, value)
    if switch in known:
        assert settings.is_on(switch) == known[switch]()
    if number in known and value.strip().isdigit():  # anything else stops the engine
        assert settings.is_nonzero(number) == known[number]()
