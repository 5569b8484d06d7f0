"""One adapter for each of PEFT's other methods, and other trainers' files."""

import json

import peft
import pytest
from safetensors.torch import load_file, save_file

from tests.support.adapters import CONFIG, LINEAR, NORMS, WEIGHTS, train

SOME = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
_SCALED = {"target_modules": ["k_proj", "v_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
_PROMPT = {"target_modules": None, "task_type": "CAUSAL_LM"}
# By `peft_type`, with a suffix for a second case. `spread` is how far training moves the parameters.
TRANSLATED = {
    "ADALORA": {"total_step": 9, "init_r": 6, "spread": 3},
    "VERA": {"r": 16, "spread": 2},
    "IA3": _SCALED | {"spread": 4},
    "IA3 fused": {"target_modules": LINEAR, "feedforward_modules": ["up_proj", "o_proj"], "spread": 4},
    "LN_TUNING": {"target_modules": NORMS},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [302, 17]},
    "LOHA": {"r": 3, "alpha": 9, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 4}, "spread": 3},
}
MERGED = {
    "ADAMSS": {"r": 16, "num_subspaces": 2},
    "BEFT": {},
    "BOFT": {"boft_n_butterfly_factor": 2, "bias": "all"},
    "C3A": {"block_size": 32},
    "DEFT": {},
    "DELORA": {},
    "FOURIERFT": {"n_frequency": 200},
    "FROD": {},
    "GLORA": {},
    "GRALORA": {"r": 4, "alpha": 8},
    "HIRA": {"r": 4, "spread": 6},
    "HRA": {"r": 4},
    "LOHA wide": {"r": 24, "alpha": 48},
    "LOKR": {"r": 2, "target_modules": [*SOME, "lm_head"], "modules_to_save": ["norm"]},
    "LORA blocks": {"r": 4, "use_bdlora": {"target_modules_bd_a": SOME, "nblocks": 2}},
    "LORA KaSA": {"r": 4, "kasa_config": {"beta": 1e-4}},
    "MISS": {"r": 8, "spread": 0.3},
    "OFT": {"oft_block_size": 8},
    "OSF": {},
    "PACA": {},
    "PEANUT": {"r": 4},
    "PSOFT": {"r": 8, "psoft_alpha": 8},
    "PVERA": {"r": 8},
    "RANDLORA": {"r": 8, "randlora_alpha": 16},
    "RANDLORA seeded": {"r": 8, "randlora_alpha": 16, "save_projection": False},
    "ROAD": {"group_size": 32},
    "SHIRA": {"r": 2},
    "SUPERTUNING": {"sparsity": 0.9},
    "TINYLORA": {"u": 8},
    "UNILORA": {},
    "VBLORA": {"vector_length": 32, "num_vectors": 16},
    "VERA seeded": {"r": 16, "save_projection": False, "spread": 2},
    "WAVEFT": {"n_frequency": 200, "scaling": 2.0},
}
PROMPTS = {
    "PROMPT_TUNING": _PROMPT | {"num_virtual_tokens": 21},
    "P_TUNING": _PROMPT | {"num_virtual_tokens": 5, "encoder_hidden_size": 32},
}
CASES = TRANSLATED | MERGED | PROMPTS
_NESTED = {"use_bdlora": "BdLoraConfig", "kasa_config": "KasaConfig"}


def has(case):
    return case.split()[0] in peft.PEFT_TYPE_TO_CONFIG_MAPPING


def train_method(base, case, **changed):
    if not has(case):
        pytest.skip(f"this release's PEFT lacks {case}")
    fields = {"target_modules": SOME} | CASES[case] | changed
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() & _NESTED:
        fields[name] = getattr(peft, _NESTED[name])(**fields[name])
    spread = fields.pop("spread", 1)
    return train(base, config=peft.PEFT_TYPE_TO_CONFIG_MAPPING[case.split()[0]](**fields), spread=spread)


def resaved(adapter, files):
    copy = adapter.copy()
    for name in (CONFIG, WEIGHTS):
        (copy.path / name).unlink()
    for name, content in files.items():
        if name.endswith(".json"):
            (copy.path / name).write_text(json.dumps(content))
        else:
            save_file({key: each.contiguous() for key, each in content.items()}, copy.path / name)
    return copy


def as_mlx_lm(adapter, kind):
    """`tests/trainers` has a folder that mlx-lm itself wrote."""
    parts, tensors = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}, {}
    for key, tensor in load_file(adapter.path / WEIGHTS).items():
        part = next(part for part in parts if key.endswith(part))
        tensors[key.removeprefix("base_model.model.").replace(part, parts[part])] = tensor.t()
    config = {
        "fine_tune_type": kind,
        "lora_parameters": {"rank": 4, "scale": 2.0},
        "model": str(adapter.base.path),
    }
    return resaved(adapter, {CONFIG: config, "adapters.safetensors": tensors})
