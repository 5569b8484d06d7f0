import hypothesis
import pytest
from hypothesis import strategies as st

from vllm_lora_compat.adapter.keys import Key, Owner, Role, parse_key
from vllm_lora_compat.mappers.trainer_prefixes import clean_key


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("m.q.lora_A.weight", Key("m.q", Role.A)),
        ("m.q.lora_B.mine.weight", Key("m.q", Role.B, adapter_name="mine")),
        ("m.q.lora_B.bias", Key("m.q", Role.B_BIAS)),
        ("m.e.lora_embedding_A.default", Key("m.e", Role.EMBEDDING_A, adapter_name="default")),
        ("m.q.lora_magnitude_vector", Key("m.q", Role.MAGNITUDE)),
        ("m.q.lora_magnitude_vector.weight", Key("m.q", Role.MAGNITUDE)),
        ("m.e.token_adapter.trainable_tokens_delta", Key("m.e", Role.TOKEN_ROWS)),
        ("m.e.token_adapter.base_layer.weight", Key("m.e", Role.WEIGHT, Owner.UNDER_TOKENS)),
        ("m.q.base_layer.bias", Key("m.q", Role.BIAS, Owner.BASE)),
        ("lm_head.original_module.weight", Key("lm_head", Role.WEIGHT, Owner.BASE)),
        ("c.modules_to_save.default.dense.weight", Key("c.dense", Role.WEIGHT, Owner.COPY)),
        ("score.weight", Key("score", Role.WEIGHT)),
        ("m.experts.base_layer.lora_A.weight", Key("m.experts.base_layer", Role.A)),
        ("m.q.lora_monteclora_sampler.std_prior", Key("m.q", Role.TRAINING_STATE)),
        ("m.q.lora_diag", None),
        ("m.q.lora_A.bias", None),
        ("m.q.lora_C.weight", None),
        ("m.q.ia3_l", None),
        ("weight", None),
    ],
)
def test_parse_key(key, expected):
    assert parse_key(key) == expected


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.q",
        "base_model.model.model.layers.0.q",
        "_orig_mod.base_model.model.model.layers.0.q",
        "module.base_model.model._orig_mod.model.layers.0._checkpoint_wrapped_module.q",
        "base_model.model.base_model.model.model.layers.0._fsdp_wrapped_module.q",
    ],
)
def test_trainer_prefixes_are_removed(key):
    assert clean_key(key)[0] == "model.layers.0.q"


SEGMENTS = st.sampled_from(
    ["model", "0", "", "weight", "bias", "lora_A", "lora_B", "base_layer", "_orig_mod", "module"]
)


@hypothesis.settings(derandomize=True, database=None)
@hypothesis.given(st.lists(SEGMENTS | st.text(max_size=4), max_size=8).map(".".join))
def test_any_key_is_either_unknown_or_names_the_start_of_itself(text):
    cleaned = clean_key(text)[0]
    assert clean_key(cleaned) == (cleaned, [])
    key = parse_key(cleaned)
    assert key is None or cleaned.startswith(key.module + ".")
