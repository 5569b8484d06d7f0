"""Mixture-of-experts blocks."""

from vllm_lora_compat.mappers.rules import Mapper

PROJECTIONS = {
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
}
# Model types whose stacked weight alternates gate and up rows, where the others have two halves.
INTERLEAVED = frozenset({"gpt_oss"})
# By the name of a stack with an axis for the experts: the model types for which its trainer may keep
# gate and up in another order than transformers does.
REORDERED_BY = {"gate_up_proj": ("gpt_oss", "inkling"), "gate_and_up": ("inkling",)}
# Model types for which NeMo AutoModel folds the router's `per_expert_scale` into the down weights.
RESCALED_BY_NEMO = ("gemma4", "diffusion_gemma")

# transformers 5 renamed Mixtral's block.
MAPPER = Mapper(
    "expert block",
    renames=(
        (r"\.mlp\.(?=experts|gate$)", ".block_sparse_moe."),
        (r"\.block_sparse_moe\.", ".mlp."),
    ),
)
