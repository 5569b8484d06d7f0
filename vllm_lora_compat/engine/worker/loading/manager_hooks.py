"""Puts the shelf in front of the engine's loader, so that a step takes its adapters from memory."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.engine.worker.loading import trainer_loaders
from vllm_lora_compat.engine.worker.state import WorkerState
from vllm_lora_compat.engine.worker.store import loads
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRARequest, WorkerLoRAManager

_PATCH = "held-adapters"


def hold_adapters(worker_manager: WorkerLoRAManager, state: WorkerState) -> None:
    """The shelf goes on the instance, in front of whatever a trainer has made of the class."""
    if _PATCH in state.journal.patches():
        return
    for symbol, wrapper in (
        (symbols.LOAD_ADAPTER, _load_adapter),
        (symbols.SET_ACTIVE_ADAPTERS, _set_active_adapters),
        (symbols.WORKER_REMOVE_ADAPTER, _remove_adapter),
        (symbols.ADD_DUMMY, _add_dummy),
        (symbols.WORKER_REMOVE_ALL, _remove_all_adapters),
    ):
        name = symbol.name_on(worker_manager)
        usual = vars(worker_manager).get(name) or functools.partial(_of_class, worker_manager, name)
        state.journal.of(_PATCH).set(worker_manager, name, functools.partial(wrapper, state, usual))


def _of_class(instance: object, name: str, *args: object, **kwargs: object) -> object:
    """Looked up at each call, since a trainer may replace the method later."""
    return getattr(type(instance), name)(instance, *args, **kwargs)


def _load_adapter(state: WorkerState, usual: Function, lora_request: LoRARequest) -> LoRAModel:
    is_direct = loads.current() is None  # a step, or a trainer that goes straight to the worker
    if is_direct and (held := state.shelf.take(lora_request)):
        return held
    try:
        lora: LoRAModel = usual(lora_request)
        if state.part_of(lora) is None:
            trainer_loaders.adopt(state, lora, lora_request.lora_name).stamp = reading.stamp_of(lora_request)
        if is_direct and not state.shelf.is_in_step:
            check_memory(state, lora)
    except AdapterRefused as refusal:
        raise refusal.of(lora_request.lora_name) from None
    if is_direct and lora_request.lora_int_id in state.shelf.entries:
        state.shelf.put(lora_request, lora)
    return lora


def check_memory(state: WorkerState, lora: LoRAModel) -> None:
    cached = state.manager.list_adapters()
    others = [state.size_of(other) for lora_id, other in cached.items() if lora_id != lora.id]
    evicted = others[0] if others and len(others) >= state.manager.capacity else 0
    size = sum(others) - evicted + state.size_of(lora)
    limits.check_memory("it and the other cached adapters", size, state.layers.live.deployment.workers)


def _set_active_adapters(state: WorkerState, usual: Function, *args: object, **kwargs: object) -> object:
    state.clear_freed_slots()
    state.shelf.is_in_step = True
    try:
        return usual(*args, **kwargs)
    finally:
        state.shelf.is_in_step = False


def _remove_adapter(state: WorkerState, usual: Function, adapter_id: int) -> object:
    state.loads.drop_outdated(adapter_id)
    # The core marks one that a request still waits for.
    if adapter_id in state.shelf.entries and not state.shelf.is_removed(adapter_id):
        del state.shelf.entries[adapter_id]
        this_process.forget_verdict(adapter_id)
    return usual(adapter_id)


def _add_dummy(state: WorkerState, usual: Function, *args: object, **kwargs: object) -> object:
    state.shelf.has_dummies = True
    return usual(*args, **kwargs)


def _remove_all_adapters(state: WorkerState, usual: Function) -> object:
    """An idle data-parallel engine takes dummy steps, which must not cost it its adapters."""
    if not state.shelf.has_dummies:
        state.shelf.entries.clear()
        this_process.forget_verdicts()
    state.shelf.has_dummies = False
    return usual()
