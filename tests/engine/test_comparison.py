"""Adapters saved by the newest PEFT, on stock vLLM and with the plugin. The outcomes make the docs' table."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys

import pytest

from tests.comparison import table
from tests.comparison.rows import GROUPS, GROWN
from tests.support import in_engine
from tests.support.machine import FOR_TRITON, RELEASE, STOCK, TRITON, reserve
from tests.support.models import base_model, make_tokenizer, scratch
from tests.support.offline import EngineError, offline
from tests.support.oracle import EFFECT, HALF_TOLERANCE, TOLERANCE
from vllm_lora_compat.engine.compat.releases import FIRST_WITH_EXPERTS, FIRST_WITH_TOWERS, Range

pytestmark = pytest.mark.slow
PYTHON = os.environ.get("NEWEST_PEFT_PYTHON", sys.executable)
HAS_EXPERTS = RELEASE in Range(FIRST_WITH_EXPERTS)
# 0.5.4 has neither of these models.
NAMES = [name for name in GROUPS if RELEASE in Range("0.6.5") or name not in ("pooling", "vision")]
MAY_BE_REFUSED = {
    "Qwen2-VL, tower": None if RELEASE in Range(FIRST_WITH_TOWERS) else r"lora-compat:tower.*visual\.",
    "Experts": None if HAS_EXPERTS else r"lora-compat:unsupported-layer.*experts",
}


@pytest.fixture(scope="module")
def made():
    (folder := scratch() / "newest-peft").mkdir()
    bases = {name: base_model(GROUPS[name].base) for name in NAMES}
    (folder / "bases.json").write_text(
        json.dumps({n: [str(b.path), b.model_class] for n, b in bases.items()})
    )
    subprocess.run([PYTHON, "-m", "tests.comparison.newest_peft", folder], cwd=table.ROOT, check=True)
    return json.loads((folder / "made.json").read_text())["rows"]


def options_of(name):
    if name == "pooling":
        return {"runner": "pooling"} if RELEASE in Range("0.10") else {"task": "classify"}
    if name == "experts" and HAS_EXPERTS:
        return FOR_TRITON
    if name == "decoder":  # transformers 4 cannot read the tokenizer that 5 saved beside the adapter
        make_tokenizer(GROWN).save_pretrained(path := scratch() / "grown-tokenizer")
        return {"tokenizer": str(path)}
    return {}


def answers(engine, name, request):
    prompts = GROUPS[name].prompts
    requests = [request] * len(prompts)
    if name != "pooling":
        return [each.logprobs[0] for each in engine.complete(requests, prompts, max_tokens=1)]
    rows = engine.pool("classify", requests, prompts, True)
    return [{label: math.log(value) for label, value in enumerate(row)} for row in rows]


def gap(actual, expected):
    pairs = zip(actual, expected, strict=True)
    gaps = [abs(row.get(str(key), math.inf) - value) for seen, row in pairs for key, value in seen.items()]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def outcomes(name, made, settings):
    """Each row's outcome, with the error if there was one."""
    group, found = GROUPS[name], {}
    is_half = name == "experts" and HAS_EXPERTS
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    with contextlib.ExitStack() as running:
        engine = None
        for number, row in enumerate(group.rows, 1):
            request = (f"adapter-{number}", number, made[row]["path"])
            failure = "stops"
            try:
                engine = engine or running.enter_context(
                    offline(
                        base_model(group.base),
                        settings | (TRITON if is_half else {}),
                        **options_of(name),
                    )
                )
                failure = "refused"
                engine.run(in_engine.add, request)
                failure = "stops"
                actual = answers(engine, name, request)
            except EngineError as error:
                found[row] = failure, str(error)
                engine = engine if failure == "refused" else running.close()
                continue
            error, effect = gap(actual, made[row]["tuned"]), gap(actual, made[row]["untuned"])
            if error < tolerance:
                assert effect > EFFECT * tolerance, row
            found[row] = "equal" if error < tolerance else "ignored" if effect < tolerance else "wrong", error
    return found


@pytest.mark.parametrize("name", NAMES)
def test_each_kind_equals_peft_or_is_refused_for_what_the_release_lacks(made, name):
    stock = outcomes(name, made, STOCK)
    plugin = outcomes(name, made, reserve(*(made[row]["path"] for row in GROUPS[name].rows)))
    print(stock)
    for row, (outcome, _) in plugin.items():
        table.record(RELEASE, row, stock[row][0], outcome)
    for row, (outcome, detail) in plugin.items():
        if refusal := MAY_BE_REFUSED.get(row):
            assert outcome == "refused" and re.search(refusal, detail), (row, detail)
        else:
            assert outcome == "equal", (row, detail)
