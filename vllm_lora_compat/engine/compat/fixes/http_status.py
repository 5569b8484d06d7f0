"""Answers a refused load with 400. vLLM answers 500, which controllers take as a reason to retry."""

from http import HTTPStatus
from typing import Any

from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.refusal import Code


def load_lora_adapter(original: Function) -> Function:
    async def load(*args: object, **kwargs: object) -> object:
        response = await original(*args, **kwargs)
        error: Any = getattr(response, "error", None)
        message = getattr(error, "message", "")
        if message.startswith("[lora-compat:") and not message.startswith(
            f"[lora-compat:{Code.INTERNAL.value}]"
        ):
            error.code, error.type = HTTPStatus.BAD_REQUEST.value, "BadRequestError"
        return response

    return load
