"""Tells the engine that a name was unloaded. vLLM only forgets the name, and keeps the weights cached."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.frontend import admission, resolving
from vllm_lora_compat.engine.frontend.known import known_to

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import OpenAIServingModels, UnloadLoRAAdapterRequest


def unload_lora_adapter(original: Function) -> Function:
    async def unload(
        models: OpenAIServingModels, request: UnloadLoRAAdapterRequest, *args: object, **kwargs: object
    ) -> object:
        adapter = models.lora_requests.get(request.lora_name)
        response = await original(models, request, *args, **kwargs)
        front: Any = models.engine_client
        client = symbols.ASYNC_CORE.of(front)
        if symbols.CALL_CORE_ASYNC.name_on(client) and adapter and isinstance(response, str):
            processor = resolving.processor_of(front)
            holds = known_to(processor).holds_on(adapter.lora_int_id)
            admission.forget(processor, adapter.lora_int_id)
            holds.is_unloaded = True
            holds.report_to(client)
            await holds.report()
        return response

    return unload
