"""A worker's side of admission. It loads an adapter, and takes it on once every worker has."""

from __future__ import annotations

from concurrent import futures
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from vllm_lora_compat.engine import messages
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.compat.patching.journal import Changes
from vllm_lora_compat.engine.compat.symbol import Symbol
from vllm_lora_compat.engine.messages import Demand, Holdings, Order, Refusal, Staged, Verdict
from vllm_lora_compat.engine.worker.loading import manager_hooks
from vllm_lora_compat.engine.worker.state import WorkerState, state_of
from vllm_lora_compat.engine.worker.store.loads import Load
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModel, LoRARequest, WorkerBase, WorkerLoRAManager


def add_worker_methods(worker_class: Symbol, changes: Changes) -> None:
    for name, method in ((messages.STAGE, stage), (messages.SETTLE, settle), (messages.FINISH, finish)):
        changes.set(worker_class.get(), name, method)


def stage(worker: WorkerBase, request: LoRARequest, order: Order) -> Staged:
    if (worker_manager := _manager_of(worker)) is None:
        return Staged()
    if (state := state_of(worker_manager._adapter_manager)) is None:
        return _try_loading(worker_manager, request)
    manager_hooks.hold_adapters(worker_manager, state)
    state.shelf.has_dummies = False
    if (load := state.loads.by_ticket.get(order.ticket)) is None:
        known = None if order.reads_again else _known(state, request, order.demand)
        if order.is_asleep and not (known or order.waits):
            return Staged(is_pending=True)
        load = Load(request, state.base_version, order.may_share, lora=known, is_new=known is None)
        state.loads.by_ticket[order.ticket] = load
    _advance(worker_manager, state, load, order)
    if load.running and not load.running.done():
        load.report()
        return Staged(is_pending=True)
    loaded = state.part_of(load.lora)
    if load.base_version != state.base_version and (loaded is None or loaded.uses_base):
        state.loads.drop(order.ticket)  # the base weights were replaced under it
        return stage(worker, request, replace(order, gifts=None, collects=False))
    if load.offer is not None:
        return Staged(offer=load.offer if order.collects else {})
    return _conclude(state, load, order.demand)


def _try_loading(worker_manager: WorkerLoRAManager, request: LoRARequest) -> Staged:
    """Where the plugin is off for the model, the engine loads it again itself."""
    load = Load(request, 0)
    is_cached = request.lora_int_id in worker_manager._adapter_manager.list_adapters()
    if symbols.LOAD_INPLACE.of(request) or not is_cached:
        load.attempt(worker_manager._load_adapter)
    return Staged(refusal=load.refusal)


def _known(state: WorkerState, request: LoRARequest, demand: Demand) -> LoRAModel | None:
    """As in the engine, an id that is in use keeps its weights, whichever folder a request names."""
    lora_id, shelf = request.lora_int_id, state.shelf
    if symbols.LOAD_INPLACE.of(request) or shelf.is_removed(lora_id):
        return None
    in_use = shelf.entries[lora_id].lora if lora_id in demand.busy and lora_id in shelf.entries else None
    return state.manager.list_adapters().get(lora_id) or in_use or shelf.held(request)


def _advance(worker_manager: WorkerLoRAManager, state: WorkerState, load: Load, order: Order) -> None:
    load.asked, device = monotonic(), state.layers.builder.layout.device
    if load.offer is not None and order.gifts is not None:
        load.gifts |= order.gifts
        futures.wait([load.running] if load.running else [])
        load.offer = load.running = None
    if not order.is_asleep:
        state.loads.turns.start_due()
    if order.waits and load.running and load.running.cancel():  # it was still waiting for its turn
        load.running = None
    if load.running:
        futures.wait([load.running] if order.waits else [])
    elif not (load.lora or load.refusal or load.offer is not None):
        load.is_asleep = order.is_asleep
        if order.waits or device.type not in ("cpu", "cuda"):  # other runtimes may belong to one thread
            load.attempt(worker_manager._load_adapter)
        elif not order.is_asleep:
            state.loads.start(load, worker_manager._load_adapter, device)


def _conclude(state: WorkerState, load: Load, demand: Demand) -> Staged:
    if load.lora is None:
        return Staged(refusal=load.refusal, is_pending=load.refusal is None)
    if load.is_new:
        _drop_unloaded(state, demand)
        try:
            manager_hooks.check_memory(state, load.lora)
            _check_waiting_prompts(state, load.lora, demand)
        except AdapterRefused as refusal:
            return Staged(refusal=Refusal.of(refusal))
    if (loaded := state.part_of(load.lora)) is None:
        return Staged()
    outcome = "" if not load.is_new else messages.PARTIAL if loaded.is_partial else messages.SERVED
    verdict = Verdict(
        loaded.vocabulary, loaded.answers_with_digit, "", outcome, loaded.changes_encoders, *loaded.of_prompts
    )
    return Staged(verdict, loaded.stamp)


def _check_waiting_prompts(state: WorkerState, lora: LoRAModel, demand: Demand) -> None:
    """The core has already laid out the prompts of unfinished requests, for the weights that they found."""
    parked = state.shelf.entries.get(lora.id)
    old = state.part_of(state.manager.list_adapters().get(lora.id) or (parked.lora if parked else None))
    if lora.id in demand.busy and old and (new := state.part_of(lora)) and old.of_prompts != new.of_prompts:
        cause = (
            "its virtual tokens or invocation differ from those of the requests in progress under its name"
        )
        raise AdapterRefused(Code.AMBIGUOUS, cause, "Load it under another name, or once they have finished.")


def settle(worker: WorkerBase, ticket: str, accepted: int, demand: Demand) -> Holdings:
    """Ends the ticket's load, if there is one. `accepted` is its adapter's id if every worker has it."""
    worker_manager = _manager_of(worker)
    manager = worker_manager and worker_manager._adapter_manager
    if (state := state_of(manager)) is None:
        known = {accepted, *demand.busy, *(manager.list_adapters() if manager else ())}
        return Holdings(known, known)
    if (load := state.loads.drop(ticket)) and load.lora and accepted:
        state.shelf.put(load.request, load.lora, is_fresh=load.is_new)
        if load.is_new:  # the very next step takes the new weights, as its requests get their salt
            state.manager.remove_adapter(accepted)
    elif load and not (load.lora or load.refusal) and symbols.TENSOR_RANK.get()() == 0:
        logger.info("Loading adapter '%s' was cancelled.", printable(load.request.lora_name))
    state.loads.drop_outdated(accepted)
    _drop_unloaded(state, demand)
    cached = state.manager.list_adapters()
    state.shelf.trim(cached, demand, state.manager.lora_slots, state.size_of)
    held = {lora_id: entry.lora for lora_id, entry in state.shelf.entries.items() if entry.lora} | cached
    return Holdings(set(state.shelf.entries), set(held), sum(map(state.size_of, held.values())))


def finish(worker: WorkerBase) -> None:
    """Before the base weights leave the device."""
    worker_manager = _manager_of(worker)
    if state := state_of(worker_manager and worker_manager._adapter_manager):
        state.loads.turns.wait_for_running()


def _drop_unloaded(state: WorkerState, demand: Demand) -> None:
    for lora_id in state.shelf.drop_unloaded(demand):
        state.manager.remove_adapter(lora_id)


def _manager_of(worker: WorkerBase) -> WorkerLoRAManager | None:
    manager: WorkerLoRAManager | None = symbols.RUNNER_MANAGER.of(getattr(worker, "model_runner", None))
    return manager
