"""Tells the output head which slots its rows belong to when it scores prompt tokens."""

from typing import Any

from torch import Tensor

from vllm_lora_compat.engine.package import Function
from vllm_lora_compat.engine.state import state_of


def with_token_slots(original: Function) -> Function:
    def compute(worker: Any, logits_fn: Function, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        made = state_of(getattr(getattr(logits_fn, "__self__", None), "lora_manager", None))
        if made is None:
            return original(worker, logits_fn, hidden_states, *args, **kwargs)

        def logits_of(rows: Tensor) -> Any:
            # The rows are a view of the step's hidden states, so their place in memory is their offset.
            first = (rows.storage_offset() - hidden_states.storage_offset()) // hidden_states.stride(0)
            with made.routing.request_slots().using(made.routing.token_slots().indices[first:]):
                return logits_fn(rows)

        return original(worker, logits_of, hidden_states, *args, **kwargs)

    return compute
