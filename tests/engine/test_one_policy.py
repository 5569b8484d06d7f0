"""A server, an audit and `check` reach one verdict on each adapter, in deployments drawn from a seed."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass
from unittest import mock

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.support import in_engine, kinds
from tests.support.adapters import LANGUAGE, TABLES, train, train_classifier
from tests.support.command import report
from tests.support.machine import RELEASE, reserve
from tests.support.models import VOCABULARY, base_model
from tests.support.offline import EngineError, offline, reference
from vllm_lora_compat.plan.capacity.room import RESERVATIONS

EXAMPLES = int(os.environ.get("DRAWN_DEPLOYMENTS", "2"))
KINDS = [
    "plain",
    "rank_above_the_default",
    "embedding_lora",
    "tables",
    "norms",
    "linear_layers",
    "dora",
    "bias",
]
OTHERS = ["added_tokens", "classifier", "rank_300", "rank_600", "misnamed"]


@dataclass(frozen=True)
class Deployment:
    model: str = "llama"
    reservations: tuple = ()
    samples: tuple = ()
    rank: int = 16
    targets: tuple = ()


@functools.cache
def adapters_for(model):
    base = base_model(model)
    if model == "qwen2_5_vl":
        tower = train(base, target_modules=r".*blocks\.\d+\.attn\.qkv")
        return {
            "language": train(base, target_modules=LANGUAGE),
            "tower": tower,
            "untrained_tower": train(base, target_modules=["qkv", "q_proj"], frozen="visual"),
            "tower_of_rank_24": train(base, target_modules=r".*blocks\.\d+\.attn\.proj", r=24),
        }
    made = kinds.train_all(base, KINDS)
    return made | {
        "added_tokens": train(base, modules_to_save=TABLES, vocabulary=VOCABULARY + 3),
        "classifier": train_classifier(base, 3),
        "rank_300": train(base, target_modules=["o_proj"], r=300),
        "rank_600": train(base, target_modules=["o_proj"], r=600),
        "misnamed": made["plain"].renamed(r"layers\.1\.", "layers.7."),
    }


def verdicts(deployment):
    """By who gives them, then by adapter: the code, and the remedy where that is a matter of room."""
    adapters = adapters_for(deployment.model)
    room = reserve(*deployment.reservations, *(adapters[name] for name in deployment.samples))
    options = {"max_lora_rank": deployment.rank, "lora_target_modules": list(deployment.targets) or None}
    flags = ["--enable-lora", "--dtype", "float32", "--max-lora-rank", deployment.rank]
    flags += ["--lora-target-modules", *deployment.targets] if deployment.targets else []
    if "added_tokens" in deployment.samples:
        options["tokenizer"] = str(adapters["added_tokens"].path)
        flags += ["--tokenizer", options["tokenizer"]]
    found = {"server": {}, "audit": {}, "check": {}}
    with offline(base_model(deployment.model), room, **options) as engine:
        for name, adapter in adapters.items():
            try:
                found["server"][name] = engine.run(in_engine.add, reference(adapter))
            except EngineError as error:
                found["server"][name] = brief(re.search(r"lora-compat:([\w-]+)", str(error))[1], str(error))
    with offline(
        base_model(deployment.model), room | {"VLLM_LORA_COMPAT_MODE": "audit"}, **options
    ) as engine:
        for name, adapter in adapters.items():
            with contextlib.suppress(EngineError):  # stock's own
                engine.run(in_engine.add, reference(adapter))
            line = re.search(
                rf"'{adapter.name}': exact mode would (apply|refuse it with ([\w-]+)).*", engine.log()
            )
            found["audit"][name] = line[2] and brief(line[2], line[0])
    with mock.patch.dict(os.environ, room):
        for name, adapter in adapters.items():
            refusal = report("check", adapter.path, "--", *flags)[1]["adapters"][0]["refusal"]
            found["check"][name] = refusal and brief(refusal["code"], refusal["remedy"])
    return found


def brief(code, message):
    return (code, re.search("(Restart with|This engine takes) .*", message)[0]) if code == "no-room" else code


def assert_agree(deployment):
    found = verdicts(deployment)
    assert found["audit"] == found["server"]
    assert found["check"] == found["server"]
    return found["server"]


def test_start_up_adapters_get_their_room_and_a_bad_one_costs_the_others_nothing():
    samples = ("rank_above_the_default", "dora", "added_tokens", "rank_600", "misnamed")
    served = assert_agree(Deployment(reservations=("none",), samples=samples))
    assert served["rank_above_the_default"] is served["dora"] is served["added_tokens"] is None
    assert served["rank_600"][0] == served["norms"][0] == "no-room"


@pytest.mark.slow
@pytest.mark.releases(">=0.32")
def test_added_tokens_need_only_room_where_folders_are_served():
    assert assert_agree(Deployment(reservations=("added-tokens", "tables")))["added_tokens"] is None


@pytest.mark.slow
@pytest.mark.releases(">=0.8")  # stock 0.7.2, and so its audit, cannot import the model
@pytest.mark.parametrize("samples", [(), ("untrained_tower",), ("tower",)])
def test_towers(samples):
    served = assert_agree(Deployment("qwen2_5_vl", samples=samples))
    assert served["language"] is served["untrained_tower"] is None
    assert (served["tower"] is None) == (samples == ("tower",) and RELEASE.release >= (0, 14))


def some(items):
    return st.lists(st.sampled_from(items), unique=True, max_size=3).map(tuple)


@pytest.mark.slow
@hypothesis.settings(
    max_examples=EXAMPLES + 1,  # the first is always the simplest
    deadline=None,
    derandomize=True,
    database=None,
    phases=[hypothesis.Phase.generate],
)
@hypothesis.given(
    st.builds(
        Deployment,
        reservations=some([*RESERVATIONS, "none"]),
        samples=some([*KINDS, *OTHERS]),
        rank=st.sampled_from([16, 8, 32]),
        targets=some(["o_proj", "q_proj", "gate_up_proj", "lm_head"])
        if RELEASE.release >= (0, 19)
        else st.just(()),
    )
)
def test_any_deployment(deployment):
    assert_agree(deployment)
