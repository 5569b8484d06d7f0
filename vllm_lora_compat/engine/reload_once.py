"""Keeps `load_inplace` from staying on the request that the server reuses for every generation."""

from typing import Any

from vllm_lora_compat.engine.package import Function


def load_lora_adapter(original: Function) -> Function:
    async def load(models: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        response = await original(models, request, *args, **kwargs)
        if getattr(kept := models.lora_requests.get(request.lora_name), "load_inplace", False):
            kept.load_inplace = False
        return response

    return load
