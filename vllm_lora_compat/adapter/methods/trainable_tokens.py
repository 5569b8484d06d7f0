"""Trainable tokens as a method of their own: the rows that LoRA's `trainable_token_indices` trains."""

import re

from vllm_lora_compat.adapter.contents import Adapter
from vllm_lora_compat.adapter.methods.translation import Saved

_ROWS = re.compile(r"\.(?=trainable_tokens_delta(\.default)?$)")


def read(saved: Saved) -> Adapter:
    tokens = saved.values.get("token_indices", [])
    config = saved.config(("token_indices", "init_weights"), trainable_token_indices=tokens)
    rows = {_ROWS.sub(".token_adapter.", key): tensor for key, tensor in saved.keyed().items()}
    return saved.adapter(config, rows, {})
