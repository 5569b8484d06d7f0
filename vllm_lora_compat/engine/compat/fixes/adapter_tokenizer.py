"""Falls back on the served tokenizer where an adapter's cannot be read, as vLLM does from 0.6.3.

`folder/weights_only.py` then refuses the adapter, unless the served one reads its text the same way.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.refusal import printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest, TokenizerGroup


def get_lora_tokenizer(original: Function) -> Function:
    def get(group: TokenizerGroup, lora_request: LoRARequest | None = None) -> object:
        try:
            return original(group, lora_request)
        except Exception as error:  # tokenizers raises Exception itself
            return _fall_back(group, lora_request, error)

    async def get_async(group: TokenizerGroup, lora_request: LoRARequest | None = None) -> object:
        try:
            return await original(group, lora_request)
        except Exception as error:
            return _fall_back(group, lora_request, error)

    return get_async if inspect.iscoroutinefunction(original) else get


def _fall_back(group: TokenizerGroup, request: LoRARequest | None, error: Exception) -> object:
    if request is None:
        raise error
    name, why = printable(request.lora_name), printable(error)
    logger.warning("Adapter '%s' has no tokenizer that can be read (%s). Using the served one.", name, why)
    group.lora_tokenizers.put(request.lora_int_id, group.tokenizer)
    return group.tokenizer
