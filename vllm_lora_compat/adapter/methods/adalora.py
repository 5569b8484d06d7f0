"""AdaLoRA: factors with a weight for each of their directions."""

from vllm_lora_compat.adapter.config import number, whole
from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.methods.translation import Saved, check_shapes

_FIELDS = (
    "target_r",
    "init_r",
    "tinit",
    "tfinal",
    "deltaT",
    "beta1",
    "beta2",
    "orth_reg_weight",
    "total_step",
)


def read(saved: Saved) -> Adapter:
    config = saved.config(_FIELDS)
    first_rank = whole("init_r", saved.values.get("init_r", 12), least=1)
    alpha = number("lora_alpha", saved.values.get("lora_alpha", 8))
    tensors, changes = saved.keyed(), {}
    for module, (a, b, weights) in saved.take(tensors, "lora_A", "lora_B", "lora_E").items():
        check_shapes(module, [a, b, weights], "ri", "or", "r1")
        # PEFT goes on dividing by the rank that training began with.
        scale = (alpha if alpha > 0 else len(a)) / (first_rank + 1e-5)
        kept = weights.flatten() != 0
        changes[module] = {"a": (a.float() * weights.float() * scale)[kept], "b": b[:, kept]}
    return saved.adapter(config, tensors, changes)
