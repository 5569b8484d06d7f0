"""LoHa: the element-wise product of two pairs of factors is one pair, of the rank squared."""

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.config import whole
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import FROM_TRAINER
from vllm_lora_compat.adapter.methods import merged
from vllm_lora_compat.adapter.methods.translation import Saved, check_shapes
from vllm_lora_compat.refusal import AdapterRefused, Code

_FIELDS = ("alpha", "rank_dropout", "module_dropout", "use_effective_conv2d", "init_weights")
_HIGHEST_RANK = 22  # whose square is the last below the highest that vLLM takes


def read(saved: Saved) -> Adapter:
    values = saved.values
    patterns = {field: values.get(field) for field in ("rank_pattern", "alpha_pattern")}
    config = saved.config(_FIELDS, r=values.get("r", 8), lora_alpha=values.get("alpha", 8), **patterns)
    ranks = patterns["rank_pattern"].values() if isinstance(patterns["rank_pattern"], dict) else ()
    if max([config.rank, *(whole("rank_pattern", rank) for rank in ranks)]) > _HIGHEST_RANK:
        return merged.read(saved)
    tensors, changes = saved.keyed(), {}
    limits.check_memory("its factors", 2 * _HIGHEST_RANK * sum(each.numel() for each in tensors.values()))
    for module, parts in saved.take(tensors, "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b").items():
        check_shapes(module, parts, "or", "ri", "or", "ri")
        b1, a1, b2, a2 = (part.float() for part in parts)
        if len(a1) != config.rank_of(module):
            cause = f"it has factors of rank {len(a1)} where its config says {config.rank_of(module)}"
            raise AdapterRefused(Code.WRONG_SHAPE, cause, FROM_TRAINER)
        a, b = (a1[:, None] * a2).flatten(0, 1), (b1[:, :, None] * b2[:, None]).flatten(1)
        changes[module] = {"a": a, "b": b * config.declared_scale(module)}
    return saved.adapter(config, tensors, changes)
