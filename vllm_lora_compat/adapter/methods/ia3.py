"""IA3: a scale on a layer's outputs, or on the inputs of a feed-forward layer."""

from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.methods.translation import Saved, check_shapes


def read(saved: Saved) -> Adapter:
    config, tensors, changes = saved.config(("feedforward_modules", "init_ia3_weights")), saved.keyed(), {}
    for module, (scale,) in saved.take(tensors, "ia3_l").items():
        is_on_inputs = scale.shape[1:] != (1,)
        check_shapes(module, [scale], "1i" if is_on_inputs else "o1")
        changes[module] = {"input_scale" if is_on_inputs else "output_scale": scale.flatten().float()}
    return saved.adapter(config, tensors, changes)
