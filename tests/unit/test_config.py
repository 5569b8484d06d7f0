import dataclasses

import peft
import pytest

from vllm_lora_compat.adapter import fields
from vllm_lora_compat.adapter.config import parse_config
from vllm_lora_compat.refusal import AdapterRefused, Findings


def parse(**values):
    return parse_config({"r": 4, "lora_alpha": 8} | values, Findings())


def test_every_field_of_pefts_config_is_classified_once():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= fields.KNOWN
    classes = (fields.APPLIED, fields.SHOWN_BY_TENSORS, fields.NO_EFFECT, fields.REFUSED)
    assert sum(map(len, classes)) == len(fields.KNOWN)


def test_pefts_default_config_needs_no_remark():
    findings = Findings()
    assert parse_config(peft.LoraConfig().to_dict(), findings).scale_of("q_proj") == 1
    assert not findings.notes


def test_patterns_match_whole_segments_and_the_first_wins():
    config = parse(
        rank_pattern={"0.q_proj": 2, "q_proj": 16}, alpha_pattern={r"layers\.1\..*": 32}, use_rslora=True
    )
    assert [config.rank_of(f"model.layers.{i}.q_proj") for i in (0, 10)] == [2, 16]
    assert [config.scale_of(f"model.layers.1.{name}") for name in ("q_proj", "xq_proj")] == [8, 16]


def test_nulls_and_whole_floats_are_read_as_meant():
    assert parse(r=4.0, rank_pattern=None, use_dora=None, modules_to_save=None) == parse()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"r": None}, "bad-config.*r must be a number, not missing"),
        ({"r": 0}, "bad-config.*at least 1"),
        ({"r": True}, "bad-config"),
        ({"lora_alpha": "16"}, "bad-config.*lora_alpha"),
        ({"lora_alpha": float("nan")}, "bad-config.*lora_alpha"),
        ({"use_rslora": "false"}, "bad-config.*true or false"),
        ({"rank_pattern": {"(": 2}}, "bad-config.*regular expression"),
        ({"modules_to_save": "lm_head"}, "bad-config.*list"),
        ({"trainable_token_indices": [-1]}, "bad-config"),
        ({"peft_type": "PREFIX_TUNING"}, "unsupported-method.*PREFIX_TUNING"),
        ({"use_next_thing": True}, "unsupported-method.*use_next_thing.*Upgrade"),
        *(({field: [1]}, f"unsupported-method.*{field}") for field in fields.REFUSED),
        *(
            ({"init_lora_weights": name}, "not-reproducible.*path_initial_model_for_weight_conversion")
            for name in ("pissa_niter_4", "corda", "astra", "lora_ga", "something_new")
        ),
        ({"init_lora_weights": "loftq"}, "not-reproducible.*quantised base"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(AdapterRefused, match=message):
        parse(**values)


def test_a_trainers_own_field_is_named_but_not_refused():
    findings = Findings()
    parse_config({"r": 4, "lora_alpha": 8, "lorap_lr_ratio": 16, "use_next_thing": False}, findings)
    assert findings.notes == ["ignored config fields that PEFT does not define (lorap_lr_ratio)"]
