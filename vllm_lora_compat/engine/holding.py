"""A worker's side of admission: it loads an adapter ahead of the step, and holds it until it is used.

The engine evicts adapters as it likes and loads them again inside the model step, where any
error is fatal. Taking them from here instead cannot fail.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from vllm_lora_compat.engine import reading, state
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

    def take(self, request: Any) -> Any:
        entry = self.entries.get(request.lora_int_id)
        if self.is_staging or entry is None or entry.path != reading.path_of(request):
            return None
        is_usable = entry.is_fresh or not getattr(request, "load_inplace", False)
        entry.is_fresh = False
        return entry.lora if is_usable and not reading.is_in_memory(request) else None

    def reloaded(self, request: Any, lora: Any) -> None:
        """A caller that went straight to the worker has replaced the weights."""
        if not self.is_staging and request.lora_int_id in self.entries:
            self.entries[request.lora_int_id] = _Entry(reading.path_of(request), lora, is_fresh=False)

    def trim(self, cached: Collection[int], busy: Collection[int], spare: int) -> None:
        newest = list(self.entries)[-spare:]
        self.entries = {i: e for i, e in self.entries.items() if i in cached or i in busy or i in newest}
        waiting = 0
        for lora_id, entry in self.entries.items():
            loaded = state.loaded_part(entry.lora)
            waiting += loaded.size if loaded and lora_id not in cached else 0
            if waiting > MAX_WAITING_BYTES and lora_id not in cached and lora_id not in newest:
                entry.lora = None


def shelf_of(worker_manager: Any) -> Shelf:
    shelf: Shelf = vars(worker_manager).setdefault(_ATTRIBUTE, Shelf())
    return shelf


def stage(worker: Any, request: Any) -> dict[str, Any]:
    """Never raises: an executor that meets an error leaves the other workers' replies unread."""
    worker_manager = getattr(getattr(worker, "model_runner", None), "lora_manager", None)
    if worker_manager is None:
        return {}
    shelf = shelf_of(worker_manager)
    is_reload = getattr(request, "load_inplace", False)
    lora = None if is_reload else worker_manager._adapter_manager.list_adapters().get(request.lora_int_id)
    shelf.is_staging = True
    try:
        lora = lora or worker_manager._load_adapter(request)
    except AdapterRefused as refusal:
        return {"refusal": [refusal.code.value, refusal.cause, refusal.remedy]}
    except Exception as error:
        logger.exception("Loading adapter '%s' failed.", printable(request.lora_name))
        cause = f"loading it failed with {printable(repr(error))}"
        return {
            "refusal": [Code.INTERNAL.value, cause, "The engine's log has the details; please report it."]
        }
    finally:
        shelf.is_staging = False
    shelf.staged = _Entry(reading.path_of(request), lora, is_fresh=True)
    loaded = state.loaded_part(lora)
    return (
        {"vocabulary": loaded.vocabulary, "answers_with_digit": loaded.answers_with_digit} if loaded else {}
    )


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
