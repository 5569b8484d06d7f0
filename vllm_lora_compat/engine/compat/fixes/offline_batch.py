"""Takes back the requests that an offline call had queued before one of them was refused."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LLM


def add_all_or_none(original: Function) -> Function:
    def add(llm: LLM, *args: object, **kwargs: object) -> object:
        first = llm.request_counter.counter
        try:
            return original(llm, *args, **kwargs)
        except ValueError:
            if symbols.WHOLE_CONFIG.of(llm.llm_engine, llm.llm_engine).lora_config:  # V0 had no whole one
                llm.llm_engine.abort_request([str(i) for i in range(first, llm.request_counter.counter)])
            raise

    return add
