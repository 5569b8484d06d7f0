"""PEFT configurations drawn at random, with a fixed seed, against PEFT."""

import os

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.support.adapters import LINEAR, NORMS, TABLES, peft_has, train
from tests.support.machine import reserve
from tests.support.models import VOCABULARY, base_model
from tests.support.offline import offline
from tests.support.oracle import PROMPT, assert_matches_peft, logits

EXAMPLES = int(os.environ.get("DRAWN_CONFIGS", "25"))


def some(items, least=0):
    return st.lists(st.sampled_from(items), min_size=least, unique=True) if items else st.just([])


@st.composite
def configs(draw):
    targets = draw(some(LINEAR, least=1)) + draw(some(TABLES))
    free_tables = [table for table in TABLES if table not in targets]
    saved = draw(some([*NORMS, *free_tables]))
    saved += draw(some([name for name in ("o_proj", "v_proj") if name not in targets]))
    config = {
        "target_modules": targets,
        "modules_to_save": saved or None,
        "r": draw(st.integers(1, 8)),
        "lora_alpha": draw(st.integers(4, 16)),
        "use_rslora": draw(st.booleans()),
        "rank_pattern": draw(st.dictionaries(st.sampled_from(targets), st.integers(1, 8), max_size=2)),
        "alpha_pattern": draw(
            st.dictionaries(st.sampled_from([*targets, r"layers\.0\..*"]), st.integers(4, 16))
        ),
        "bias": draw(st.sampled_from(["none", "all", "lora_only"])),
        "vocabulary": draw(st.sampled_from([0, 0, VOCABULARY - 9])),
    }
    if config["rank_pattern"] and not peft_has("lora_bias"):
        config["alpha_pattern"] = {}  # before 0.14, PEFT looked both fields up with one key
    variants = [{}, {"use_dora": True}, {"init_lora_weights": "gaussian"}]
    if "embed_tokens" not in targets:  # PEFT has neither for embeddings
        variants += [{"lora_bias": True}, {"init_lora_weights": "olora"}, {"init_lora_weights": "pissa"}]
        variants += [{"init_lora_weights": "pissa", "use_dora": True}]
    config |= draw(st.sampled_from([variant for variant in variants if peft_has(*variant)]))
    if free_tables == TABLES and "embed_tokens" not in saved and peft_has("trainable_token_indices"):
        config["trainable_token_indices"] = draw(some(PROMPT)) or None
    if peft_has("ensure_weight_tying"):
        config["ensure_weight_tying"] = draw(st.booleans())
    return config


@pytest.fixture(scope="module", params=["qwen2", "qwen2_tied"])
def served(request):
    base = base_model(request.param)
    whole_linears = train(base, target_modules=["q_proj"], modules_to_save=["o_proj", "v_proj"])
    with offline(base, reserve("dora", "bias", "norms", "tables", whole_linears)) as engine:
        yield engine, base


@hypothesis.settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, phases=[hypothesis.Phase.generate]
)
@hypothesis.given(config=configs())
def test_matches_peft(served, config):
    engine, base = served
    try:
        adapter = train(base, **config)
        logits(adapter.oracle)
    except (ValueError, TypeError, KeyError, RuntimeError, AttributeError):
        hypothesis.reject()  # PEFT itself cannot make, load or run this combination
    assert_matches_peft(adapter, *engine.complete([adapter], max_tokens=2, prompt_logprobs=1))
