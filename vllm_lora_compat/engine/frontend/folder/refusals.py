"""Errors that fail one request with 400."""

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.refusal import AdapterRefused


def rejection_class() -> type[Exception]:
    return symbols.VALIDATION_ERROR.get() or ValueError


def rejection(message: str) -> Exception:
    return rejection_class()(message)


def of_request(refusal: AdapterRefused) -> Exception:
    """The adapter stays loaded for the requests that this does not touch."""
    start = f"[lora-compat:{refusal.code.value}] The adapter cannot answer this request as it was trained"
    return rejection(f"{start}: {refusal.cause}. {refusal.remedy}")
