"""LN tuning: trained copies of norms, as `modules_to_save` makes them."""

from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.methods.translation import Saved


def read(saved: Saved) -> Adapter:
    config, tensors = saved.config(()), saved.keyed()
    copies = {key.replace(".ln_tuning_layers.", ".modules_to_save."): each for key, each in tensors.items()}
    return saved.adapter(config, copies, {})
