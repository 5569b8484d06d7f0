import pickle
import re
from pathlib import Path

from vllm_lora_compat.engine.table import PATCHES
from vllm_lora_compat.plan.capacity.room import RESERVATIONS
from vllm_lora_compat.refusal import AdapterRefused, Code, list_names

DOCS = Path(__file__).parents[2] / "docs"


def test_runs_of_layers_are_collapsed():
    names = [f"layers.{index}.mlp.up_proj" for index in (*range(28), 30)] + ["layers.2.norm", "lm_head"]
    assert list_names(names) == "layers.[0-27,30].mlp.up_proj, layers.2.norm, lm_head"


def test_long_lists_and_terminal_codes_do_not_reach_the_message():
    assert list_names(["\x1b[2Ja", "b", "c", "d", "e", "f"]) == "?[2Ja, b, c, d and 2 more"


def test_a_refusal_survives_the_trip_between_processes():
    refusal = pickle.loads(pickle.dumps(AdapterRefused(Code.TOWER, "why", "Remedy.").of("mine")))
    assert refusal.code is Code.TOWER
    assert str(refusal) == "[lora-compat:tower] Adapter 'mine' was refused: why. Remedy."


def first_cells(page):
    return set(re.findall(r"^\| `([^`]+)` \|", (DOCS / page).read_text(), re.MULTILINE))


def test_the_docs_list_every_code_reservation_and_patch():
    assert first_cells("refusals.md") >= {code.value for code in Code}
    assert first_cells("settings.md") >= set(RESERVATIONS)
    for patch in PATCHES:
        assert f"| `{patch.name}` | {patch.releases} | {patch.why} |" in (DOCS / "internals.md").read_text()
