"""A worker's side of admission: it loads an adapter ahead of the step, and holds it until it is used.

The engine evicts adapters as it likes and loads them again inside the model step, where any
error is fatal. Taking them from here instead cannot fail.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.engine import foreign, metrics, reading, state
from vllm_lora_compat.engine.deployment import deployment_of
from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

# Host memory for adapters that wait outside the engine's own cache. Beyond it they are checked, not held.
MAX_WAITING_BYTES = 4 << 30
_ATTRIBUTE = "_lora_compat_shelf"


@dataclass
class _Entry:
    path: str
    lora: Any
    is_fresh: bool  # just loaded, so a request to load it in place need not read it again


@dataclass
class Shelf:
    entries: dict[int, _Entry] = field(default_factory=dict)  # oldest first
    staged: _Entry | None = None
    is_staging: bool = False
    is_in_step: bool = False

    def held(self, request: Any) -> Any:
        entry = self.entries.get(request.lora_int_id)
        return entry.lora if entry and entry.path == reading.path_of(request) else None

    def take(self, request: Any) -> Any:
        if self.is_staging or (lora := self.held(request)) is None:
            return None
        entry = self.entries[request.lora_int_id]
        was_fresh, entry.is_fresh = entry.is_fresh, False
        may_differ = getattr(request, "load_inplace", False) or reading.is_in_memory(request)
        return lora if was_fresh or self.is_in_step or not may_differ else None

    def reloaded(self, request: Any, lora: Any) -> None:
        """A caller that went straight to the worker has replaced the weights."""
        if not self.is_staging and request.lora_int_id in self.entries:
            self.entries[request.lora_int_id] = _Entry(reading.path_of(request), lora, is_fresh=False)

    def trim(self, cached: Collection[int], busy: Collection[int], spare: int) -> None:
        newest = list(self.entries)[-spare:]
        self.entries = {i: e for i, e in self.entries.items() if i in cached or i in busy or i in newest}
        waiting = 0
        for lora_id, entry in self.entries.items():
            waiting += _size(entry.lora) if lora_id not in cached else 0
            if waiting > MAX_WAITING_BYTES and lora_id not in cached and lora_id not in newest:
                entry.lora = None


def _size(lora: Any) -> int:
    loaded = state.loaded_part(lora)
    return loaded.size if loaded else 0


def shelf_of(worker_manager: Any) -> Shelf:
    """The shelf goes on the instance, in front of whatever a trainer has made of the class."""
    if _ATTRIBUTE not in vars(worker_manager):
        setattr(worker_manager, _ATTRIBUTE, Shelf())
        setattr(worker_manager._adapter_manager, _ATTRIBUTE, getattr(worker_manager, _ATTRIBUTE))
        for name, wrap in _WRAPPERS.items():
            setattr(worker_manager, name, MethodType(wrap(_usual(worker_manager, name)), worker_manager))
    shelf: Shelf = getattr(worker_manager, _ATTRIBUTE)
    return shelf


def _usual(worker_manager: Any, name: str) -> Function:
    if own := vars(worker_manager).get(name):
        return lambda _, *args, **kwargs: own(*args, **kwargs)
    return lambda self, *args, **kwargs: getattr(type(self), name)(self, *args, **kwargs)


def stage(worker: Any, request: Any) -> dict[str, Any]:
    """Never raises: an executor that meets an error leaves the other workers' replies unread."""
    worker_manager = getattr(getattr(worker, "model_runner", None), "lora_manager", None)
    if worker_manager is None:
        return {}
    shelf, known = shelf_of(worker_manager), None
    if not getattr(request, "load_inplace", False):
        known = worker_manager._adapter_manager.list_adapters().get(request.lora_int_id) or shelf.held(
            request
        )
    shelf.is_staging = True
    try:
        lora = known or worker_manager._load_adapter(request)
    except AdapterRefused as refusal:
        return {"refusal": [refusal.code.value, refusal.cause, refusal.remedy]}
    except Exception as error:
        logger.exception("Loading adapter '%s' failed.", printable(request.lora_name))
        cause = f"loading it failed with {printable(repr(error.__cause__ or error))}"
        return {"refusal": [Code.INTERNAL.value, cause, "The engine's log has the details."]}
    finally:
        shelf.is_staging = False
    shelf.staged = _Entry(reading.path_of(request), lora, is_fresh=known is None)
    if (loaded := state.loaded_part(lora)) is None:
        return {}
    return {
        "vocabulary": loaded.vocabulary,
        "answers_with_digit": loaded.answers_with_digit,
        "stamp": loaded.stamp,
        "outcome": "" if known else metrics.PARTIAL if loaded.is_partial else metrics.SERVED,
    }


def settle(worker: Any, lora_id: int, accepted: bool, busy: list[int]) -> list[int]:
    """Keeps what was staged if every worker accepted it. Returns the adapters that need no new check."""
    worker_manager = getattr(getattr(worker, "model_runner", None), "lora_manager", None)
    if worker_manager is None:
        return [lora_id]
    shelf, manager = shelf_of(worker_manager), worker_manager._adapter_manager
    staged, shelf.staged = shelf.staged, None
    if accepted and staged:
        shelf.entries.pop(lora_id, None)
        shelf.entries[lora_id] = staged
    shelf.trim(manager.list_adapters().keys(), set(busy), manager.lora_slots)
    return list(shelf.entries)


def drop_derived(manager: Any) -> int:
    """Unloads the adapters that were worked out from the base weights, and returns how many."""
    shelf: Shelf = getattr(manager, _ATTRIBUTE, None) or Shelf()
    loras = {lora_id: entry.lora for lora_id, entry in shelf.entries.items()} | manager.list_adapters()
    derived = [i for i, lora in loras.items() if (loaded := state.loaded_part(lora)) and loaded.uses_base]
    for lora_id in derived:
        shelf.entries.pop(lora_id, None)
        manager.remove_adapter(lora_id)
    return len(derived)


def _load_adapter(original: Function) -> Function:
    def load(worker_manager: Any, request: Any) -> Any:
        shelf, manager = shelf_of(worker_manager), worker_manager._adapter_manager
        if (made := state.state_of(manager)) is None:
            return original(worker_manager, request)
        if lora := shelf.take(request):
            return lora
        try:
            lora = original(worker_manager, request)
            if state.loaded_part(lora) is None:
                foreign.adopt(manager, made, lora, request.lora_name).stamp = reading.stamp_of(request)
            if not shelf.is_in_step:
                _check_memory(manager, lora)
        except AdapterRefused as refusal:
            raise refusal.of(request.lora_name) from None
        shelf.reloaded(request, lora)
        return lora

    return load


def _check_memory(manager: Any, lora: Any) -> None:
    others = [_size(other) for lora_id, other in manager.list_adapters().items() if lora_id != lora.id]
    evicted = others[0] if others and len(others) >= manager.capacity else 0
    size, workers = sum(others) - evicted + _size(lora), deployment_of(manager.lora_config).workers
    limits.check_memory("it and the other cached adapters", size, workers)


def _set_active_adapters(original: Function) -> Function:
    def set_active(worker_manager: Any, *args: Any, **kwargs: Any) -> Any:
        shelf = shelf_of(worker_manager)
        shelf.is_in_step = True
        try:
            return original(worker_manager, *args, **kwargs)
        finally:
            shelf.is_in_step = False

    return set_active


def remove_adapter(original: Function) -> Function:
    def remove(worker_manager: Any, adapter_id: int) -> Any:
        shelf_of(worker_manager).entries.pop(adapter_id, None)
        return original(worker_manager, adapter_id)

    return remove


def remove_all_adapters(original: Function) -> Function:
    def remove_all(worker_manager: Any) -> Any:
        shelf_of(worker_manager).entries.clear()
        return original(worker_manager)

    return remove_all


_WRAPPERS = {
    "_load_adapter": _load_adapter,
    "set_active_adapters": _set_active_adapters,
    "remove_adapter": remove_adapter,
    "remove_all_adapters": remove_all_adapters,
}
