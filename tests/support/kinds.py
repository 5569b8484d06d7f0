"""One adapter of each kind that PEFT saves for a decoder."""

from tests.support.adapters import LINEAR, NORMS, TABLES, peft_has, train
from tests.support.oracle import PROMPT, TOLERANCE, assert_matches_base, assert_matches_peft

KINDS = {
    "plain": {},
    "one_member_of_a_fused_layer": {"target_modules": ["v_proj", "up_proj"]},
    "rslora_with_patterns": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 8},
        "alpha_pattern": {"down_proj": 20},
    },
    "rank_above_the_default": {"r": 24, "lora_alpha": 12},
    "embedding_lora": {"target_modules": [*LINEAR, *TABLES]},
    "no_linear_layer": {"target_modules": TABLES},
    "tables": {"modules_to_save": TABLES},
    "head_alone": {"modules_to_save": ["lm_head"]},
    "shrunk_tables": {"modules_to_save": TABLES, "vocabulary": 390},
    "shrunk_embedding_lora": {"target_modules": ["q_proj", *TABLES], "vocabulary": 390},
    "trainable_tokens": {"trainable_token_indices": [302, 300, 17]},
    "norms": {"modules_to_save": NORMS},
    "linear_layers": {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "o_proj", "up_proj"]},
    "dora": {"use_dora": True, "rank_pattern": {"v_proj": 2}},
    "dora_on_tables": {"use_dora": True, "target_modules": ["k_proj", *TABLES], "lora_bias": False},
    "bias": {"bias": "all"},
    "lora_bias": {"lora_bias": True, "target_modules": [*LINEAR, "lm_head"]},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
}


def train_all(base, names=KINDS):
    """Leaves out the kinds that this release's PEFT cannot make."""
    usable = (name for name in names if peft_has(*KINDS[name].keys() - {"vocabulary"}))
    return {name: train(base, seed=seed, **KINDS[name]) for seed, name in enumerate(usable)}


def assert_mixed_batch(engine, base, adapters, tolerance=TOLERANCE, prompt=PROMPT, prompt_logprobs=1):
    """The adapters with the base model between them, each with a prompt of another length."""
    batch = [model for adapter in adapters for model in (adapter, None)]
    prompts = [prompt[: len(prompt) - index % 3] for index in range(len(batch))]
    for adapter, completion in zip(
        batch, engine.complete(batch, prompts, prompt_logprobs=prompt_logprobs), strict=True
    ):
        if adapter:
            assert_matches_peft(adapter, completion, tolerance)
        else:
            assert_matches_base(base, completion, tolerance)
