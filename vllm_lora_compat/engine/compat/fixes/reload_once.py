"""Keeps `load_inplace` from staying on the request that the server reuses for every generation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoadLoRAAdapterRequest, OpenAIServingModels


def load_lora_adapter(original: Function) -> Function:
    async def load(
        models: OpenAIServingModels, request: LoadLoRAAdapterRequest, *args: object, **kwargs: object
    ) -> object:
        response = await original(models, request, *args, **kwargs)
        if (kept := models.lora_requests.get(request.lora_name)) and symbols.LOAD_INPLACE.of(kept):
            kept.load_inplace = False
        return response

    return load
