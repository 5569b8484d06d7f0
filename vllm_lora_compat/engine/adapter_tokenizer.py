"""Falls back on the served tokenizer where an adapter's cannot be read, as vLLM does from 0.6.3."""

import inspect
from typing import Any

from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.refusal import printable


def get_lora_tokenizer(original: Function) -> Function:
    def get(group: Any, lora_request: Any = None) -> Any:
        try:
            return original(group, lora_request)
        except Exception as error:  # tokenizers raises Exception itself
            return _fall_back(group, lora_request, error)

    async def get_async(group: Any, lora_request: Any = None) -> Any:
        try:
            return await original(group, lora_request)
        except Exception as error:
            return _fall_back(group, lora_request, error)

    return get_async if inspect.iscoroutinefunction(original) else get


def _fall_back(group: Any, request: Any, error: Exception) -> Any:
    name, why = printable(request.lora_name), printable(error)
    logger.warning("Adapter '%s' has no tokenizer that can be read (%s). Using the served one.", name, why)
    group.lora_tokenizers.put(request.lora_int_id, group.tokenizer)
    return group.tokenizer
