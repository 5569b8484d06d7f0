"""A worker's side of admission: it loads an adapter onto its shelf, and the engine takes it from there."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.compat.symbol import Symbol
from vllm_lora_compat.engine.patching.journal import Changes
from vllm_lora_compat.engine.shared import messages, reading
from vllm_lora_compat.engine.shared.messages import Refusal, Staged, Verdict
from vllm_lora_compat.engine.worker import trainer_loaders
from vllm_lora_compat.engine.worker.shelf import Entry, Shelf
from vllm_lora_compat.engine.worker.state import WorkerState, state_of
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRARequest, WorkerBase, WorkerLoRAManager

_PATCH = "held-adapters"


def add_worker_methods(worker_class: Symbol, changes: Changes) -> None:
    changes.set(worker_class.get(), messages.STAGE, stage)
    changes.set(worker_class.get(), messages.SETTLE, settle)


def stage(worker: WorkerBase, request: LoRARequest) -> Staged:
    """Never raises: an executor that meets an error leaves the other workers' replies unread."""
    if (worker_manager := _manager_of(worker)) is None:
        return Staged()
    manager = worker_manager._adapter_manager
    if state := state_of(manager):
        hold_adapters(worker_manager, state)
    shelf, known = state.shelf if state else Shelf(), None
    if not symbols.LOAD_INPLACE.of(request):
        known = manager.list_adapters().get(request.lora_int_id) or shelf.held(request)
    shelf.is_staging = True
    try:
        lora = known or worker_manager._load_adapter(request)
    except AdapterRefused as refusal:
        return Staged(refusal=Refusal.of(refusal))
    except Exception as error:
        logger.exception("Loading adapter '%s' failed.", printable(request.lora_name))
        cause = f"loading it failed with {printable(repr(error.__cause__ or error))}"
        return Staged(refusal=Refusal(Code.INTERNAL.value, cause, "The engine's log has the details."))
    finally:
        shelf.is_staging = False
    shelf.staged = Entry(reading.path_of(request), lora, is_fresh=known is None)
    if state is None or (loaded := state.part_of(lora)) is None:
        return Staged()
    outcome = "" if known else messages.PARTIAL if loaded.is_partial else messages.SERVED
    verdict = Verdict(loaded.vocabulary, loaded.answers_with_digit, "", outcome, loaded.changes_encoders)
    return Staged(verdict, loaded.stamp)


def settle(worker: WorkerBase, lora_id: int, accepted: bool, busy: list[int]) -> list[int]:
    """Keeps what was staged if every worker accepted it. Returns the adapters that need no new check."""
    if (worker_manager := _manager_of(worker)) is None:
        return [lora_id]
    cached = worker_manager._adapter_manager.list_adapters().keys()
    if (state := state_of(worker_manager._adapter_manager)) is None:
        return [*cached, *busy]
    shelf = state.shelf
    staged, shelf.staged = shelf.staged, None
    if accepted and staged:
        shelf.entries.pop(lora_id, None)
        shelf.entries[lora_id] = staged
    shelf.trim(cached, set(busy), state.manager.lora_slots, state.size_of)
    return list(shelf.entries)


def _manager_of(worker: WorkerBase) -> WorkerLoRAManager | None:
    manager: WorkerLoRAManager | None = symbols.RUNNER_MANAGER.of(getattr(worker, "model_runner", None))
    return manager


def hold_adapters(worker_manager: WorkerLoRAManager, state: WorkerState) -> None:
    """The shelf goes on the instance, in front of whatever a trainer has made of the class."""
    if _PATCH in state.journal.patches():
        return
    for symbol, wrapper in (
        (symbols.LOAD_ADAPTER, _load_adapter),
        (symbols.SET_ACTIVE_ADAPTERS, _set_active_adapters),
        (symbols.WORKER_REMOVE_ADAPTER, _remove_adapter),
        (symbols.WORKER_REMOVE_ALL, _remove_all_adapters),
    ):
        name = symbol.name_on(worker_manager)
        usual = vars(worker_manager).get(name) or functools.partial(_of_class, worker_manager, name)
        state.journal.of(_PATCH).set(worker_manager, name, functools.partial(wrapper, state, usual))


def _of_class(instance: object, name: str, *args: object, **kwargs: object) -> object:
    """Looked up at each call, since a trainer may replace the method later."""
    return getattr(type(instance), name)(instance, *args, **kwargs)


def _load_adapter(state: WorkerState, usual: Function, lora_request: LoRARequest) -> LoRAModel:
    if held := state.shelf.take(lora_request):
        return held
    try:
        lora: LoRAModel = usual(lora_request)
        if state.part_of(lora) is None:
            trainer_loaders.adopt(state, lora, lora_request.lora_name).stamp = reading.stamp_of(lora_request)
        if not state.shelf.is_in_step:
            _check_memory(state, lora)
    except AdapterRefused as refusal:
        raise refusal.of(lora_request.lora_name) from None
    state.shelf.reloaded(lora_request, lora)
    return lora


def _check_memory(state: WorkerState, lora: LoRAModel) -> None:
    cached = state.manager.list_adapters()
    others = [state.size_of(other) for lora_id, other in cached.items() if lora_id != lora.id]
    evicted = others[0] if others and len(others) >= state.manager.capacity else 0
    size = sum(others) - evicted + state.size_of(lora)
    limits.check_memory("it and the other cached adapters", size, state.layers.live.deployment.workers)


def _set_active_adapters(state: WorkerState, usual: Function, *args: object, **kwargs: object) -> object:
    state.shelf.is_in_step = True
    try:
        return usual(*args, **kwargs)
    finally:
        state.shelf.is_in_step = False


def _remove_adapter(state: WorkerState, usual: Function, adapter_id: int) -> object:
    state.shelf.entries.pop(adapter_id, None)
    return usual(adapter_id)


def _remove_all_adapters(state: WorkerState, usual: Function) -> object:
    state.shelf.entries.clear()
    return usual()
