"""Tells the engine that a name was unloaded. vLLM only forgets the name, and keeps the weights cached."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.messages import UNLOAD

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import OpenAIServingModels, UnloadLoRAAdapterRequest


def unload_lora_adapter(original: Function) -> Function:
    async def unload(
        models: OpenAIServingModels, request: UnloadLoRAAdapterRequest, *args: object, **kwargs: object
    ) -> object:
        adapter = models.lora_requests.get(request.lora_name)
        response = await original(models, request, *args, **kwargs)
        ask = symbols.CALL_CORE_ASYNC.of(symbols.ASYNC_CORE.of(models.engine_client))
        if ask and adapter and isinstance(response, str):
            await ask(UNLOAD, adapter.lora_int_id)
        return response

    return unload
