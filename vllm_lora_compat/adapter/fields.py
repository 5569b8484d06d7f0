"""What each field of PEFT's `LoraConfig` means for serving."""

NEWEST_PEFT = (0, 22)  # whose fields are all here

APPLIED = frozenset(
    {
        "peft_type",
        "peft_version",
        "task_type",
        "r",
        "lora_alpha",
        "use_rslora",
        "rank_pattern",
        "alpha_pattern",
        "use_dora",
        "lora_bias",
        "modules_to_save",
        "trainable_token_indices",
        "init_lora_weights",
        "ensure_weight_tying",
        "target_parameters",
        "alora_invocation_tokens",
        "lora_B_layout",  # this and the next are Unsloth's
        "unsloth_fused_expert_lora",
        "context_length",  # not PEFT's: long-context adapters for old vLLM releases
    }
)

# The saved tensors show everything that these select.
SHOWN_BY_TENSORS = frozenset(
    {
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "bias",
        "fan_in_fan_out",
    }
)

NO_EFFECT = frozenset(
    {
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
        "lora_dropout",
        "runtime_config",
        "megatron_config",
        "megatron_core",
        "qalora_group_size",
        "velora_config",
        "monteclora_config",
        # These only take effect through `init_lora_weights`.
        "loftq_config",
        "eva_config",
        "corda_config",
        "astra_config",
        "lora_ga_config",
    }
)

# Refused when set: the method's name, and whether merging it into the base model is a way out.
REFUSED = {
    "arrow_config": ("Arrow routing", False),
    "layer_replication": ("layer replication", True),
    "use_qalora": ("QA-LoRA", False),
}

# Variants that the installed PEFT merges for us: KaSA and block-diagonal LoRA.
MERGED = frozenset({"kasa_config", "use_bdlora"})

KNOWN = APPLIED | SHOWN_BY_TENSORS | NO_EFFECT | MERGED | frozenset(REFUSED)

# These mean the same for whichever method has them.
OF_EVERY_METHOD = frozenset(
    {
        "peft_type",
        "peft_version",
        "task_type",
        "modules_to_save",
        "trainable_token_indices",
        "ensure_weight_tying",
    }
)

# Values of `init_lora_weights` that leave the base weights alone.
PLAIN_INITS = frozenset({"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"})
# These subtract the initial factors from the base weights, in a way that can be repeated.
RESIDUAL_INITS = frozenset({"pissa", "olora"})
