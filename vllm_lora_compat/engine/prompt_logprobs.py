"""Tells the output head which slots its rows belong to when it scores prompt tokens."""

from typing import Any

from torch import Tensor

from vllm_lora_compat.engine import engine_head
from vllm_lora_compat.engine.package import Function
from vllm_lora_compat.engine.state import state_of


def with_logits_fn(original: Function) -> Function:
    def compute(worker: Any, logits_fn: Function, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(worker, _with_token_slots(logits_fn, hidden_states), hidden_states, *args, **kwargs)

    return compute


class _WithOtherHead:
    def __init__(self, model: Any, compute_logits: Function) -> None:
        self._model, self.compute_logits = model, compute_logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)  # before 0.8.5 the runner also takes its sampler from here


def with_runners_model(original: Function) -> Function:
    """The earlier model runner calls the model itself."""

    def compute(runner: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not runner.lora_config:
            return original(runner, hidden_states, *args, **kwargs)
        model = runner.model
        runner.model = _WithOtherHead(model, _with_token_slots(model.compute_logits, hidden_states))
        try:
            return original(runner, hidden_states, *args, **kwargs)
        finally:
            runner.model = model

    return compute


def _with_token_slots(compute_logits: Function, hidden_states: Tensor) -> Function:
    made = state_of(getattr(getattr(compute_logits, "__self__", None), "lora_manager", None))
    if made is None:
        return compute_logits

    def compute(rows: Tensor, *args: Any) -> Any:
        # The rows are a view of the step's hidden states, so their place in memory is their offset.
        first = (rows.storage_offset() - hidden_states.storage_offset()) // hidden_states.stride(0)
        slots = made.routing.token_slots().indices[first:]
        with made.routing.request_slots().using(slots), engine_head.avoided(made.engine_heads):
            return compute_logits(rows, *args)

    return compute
