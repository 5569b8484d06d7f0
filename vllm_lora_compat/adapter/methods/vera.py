"""VeRA: two trained vectors on a pair of random factors that all layers share."""

import torch

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.grouping import FROM_TRAINER
from vllm_lora_compat.adapter.methods import merged
from vllm_lora_compat.adapter.methods.translation import Saved, check_shapes
from vllm_lora_compat.refusal import AdapterRefused, Code

_FIELDS = ("projection_prng_key", "save_projection", "vera_dropout", "d_initial", "init_weights")
_SHARED = ("base_model.vera_A", "base_model.vera_B")


def read(saved: Saved) -> Adapter:
    if saved.values.get("save_projection") is False:  # PEFT draws the pair again, from a seed
        return merged.read(saved)
    config, tensors = saved.config(_FIELDS), saved.keyed()
    vectors = saved.take(tensors, "vera_lambda_d", "vera_lambda_b")
    if vectors and not all(key in tensors for key in _SHARED):
        raise AdapterRefused(Code.MISSING_TENSOR, "vera_A or vera_B is missing", FROM_TRAINER)
    a, b = (tensors.pop(key, torch.zeros(0, 0)).float() for key in _SHARED)
    # Earlier PEFT also saved the pair under each layer.
    for module, copies in saved.take(tensors, "vera_A", "vera_B").items():
        if not all(map(torch.equal, (a, b), (copy.float() for copy in copies))):
            tensors[f"{module}.vera_A"] = copies[0]  # which is then named as unknown
    limits.check_memory("its factors", 4 * len(vectors) * (a.numel() + b.numel()))
    changes = {}
    for module, (inner, outer) in vectors.items():
        check_shapes(module, [a, b[: outer.numel()], inner, outer], "ri", "or", "r", "o")
        changes[module] = {"a": a, "b": b[: len(outer)] * outer.float()[:, None] * inner.float()}
    adapter = saved.adapter(config, tensors, changes)
    for each in adapter.modules:
        each.has_spare_inputs = each.name in changes
    return adapter
