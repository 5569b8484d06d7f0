"""What is left to check as a tenant's tokenizer runs. `tokenizer_limits` has bounded its steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.adapter.extras.tokenizer_files import FAST, SAVE_AGAIN
from vllm_lora_compat.adapter.extras.tokenizer_limits import GROWTH
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.frontend.folder.refusals import of_request
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import TokenizersBackend

_METHODS = ("__call__", "encode", "decode", "batch_decode", "convert_tokens_to_string")
_PIECE = 1024  # characters


@contextmanager
def surviving_panics() -> Iterator[None]:
    """A panic in Rust arrives as a BaseException, which no handler of the server's catches."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # pyo3 does not export the class
            raise
        cause = f"{FAST} makes the tokenizers library panic ({printable(error)})"
        raise of_request(AdapterRefused(Code.BAD_FILE, cause, SAVE_AGAIN)) from None


def guarded(tokenizer: TokenizersBackend, served: TokenizersBackend, max_tokens: int) -> TokenizersBackend:
    """vLLM bounds a prompt's characters, but before a normalizer has made more of them."""
    own, usual = (
        getattr(getattr(each, "backend_tokenizer", None), "normalizer", None) for each in (tokenizer, served)
    )
    is_usual = own is None or (usual is not None and own.__getstate__() == usual.__getstate__())
    longest = max_tokens * served.max_chars_per_token

    def guard(method: Function) -> Function:
        def call(self: object, *args: object, **kwargs: object) -> object:
            with surviving_panics():
                for text in () if is_usual else (*args, *kwargs.values()):
                    if isinstance(text, str) and len(text) * GROWTH > longest:
                        _check_length(own, text, max(longest, 2 * len(text)))
                return method(self, *args, **kwargs)

        return call

    cls = type(tokenizer)
    methods = {name: guard(getattr(cls, name)) for name in _METHODS}
    tokenizer.__class__ = type(cls.__name__, (cls,), methods | {"__module__": cls.__module__})
    return tokenizer


def _check_length(normalizer: Any, text: str, limit: int) -> None:
    length = 0
    for start in range(0, len(text), _PIECE):
        if (length := length + len(normalizer.normalize_str(text[start : start + _PIECE]))) > limit:
            cause = f"the normalizer in {FAST} makes this text longer than {limit:,} characters"
            raise of_request(AdapterRefused(Code.TOO_LARGE, cause, "Send a shorter text."))
