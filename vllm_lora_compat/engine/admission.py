"""Has every worker load an adapter before any request for it is scheduled."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.caches import Salts
from vllm_lora_compat.refusal import AdapterRefused

STAGE, SETTLE = "lora_compat_stage", "lora_compat_settle"  # the methods that workers gain
Broadcast = Callable[..., list[Any]]


@dataclass(frozen=True)
class Verdict:
    """What requests to an accepted adapter must be held to."""

    vocabulary: int = 0  # 0 where the adapter was not ours to read
    answers_with_digit: bool = False
    salt: str = ""  # for the engine's caches, where other weights have gone by this adapter's name
    outcome: str = ""  # "" unless this very call loaded it


class Verdicts:
    """By adapter id, and only for the path that was checked."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Verdict]] = {}
        self.salts = Salts()
        _in_this_process.add(self)

    def ids(self) -> list[int]:
        return list(self._known)

    def get(self, request: Any) -> Verdict | None:
        path, verdict = self._known.get(request.lora_int_id, ("", None))
        return verdict if path == reading.path_of(request) else None

    def is_settled(self, request: Any) -> bool:
        return not getattr(request, "load_inplace", False) and self.get(request) is not None

    def record(self, request: Any, verdict: Verdict) -> None:
        self._known[request.lora_int_id] = (reading.path_of(request), replace(verdict, outcome=""))

    def forget(self, lora_id: int) -> None:
        self._known.pop(lora_id, None)

    def keep_only(self, lora_ids: set[int]) -> None:
        self._known = {lora_id: known for lora_id, known in self._known.items() if lora_id in lora_ids}


_in_this_process: "weakref.WeakSet[Verdicts]" = weakref.WeakSet()


def forget_all() -> None:
    for verdicts in list(_in_this_process):
        verdicts.keep_only(set())


def verdicts_of(owner: Any) -> Verdicts:
    if "_lora_compat_verdicts" not in vars(owner):
        owner._lora_compat_verdicts = Verdicts()
    verdicts: Verdicts = owner._lora_compat_verdicts
    return verdicts


def admit(verdicts: Verdicts, request: Any, broadcast: Broadcast, running: Iterable[Any]) -> Verdict:
    """`running` yields the adapter, or None, of each unfinished request. Raises the refusal."""
    if verdicts.is_settled(request) and (known := verdicts.get(request)):
        return known
    replies = broadcast(STAGE, request)
    refusal = next((reply["refusal"] for reply in replies if "refusal" in reply), None)
    busy = sorted({other.lora_int_id for other in running if other})
    held = broadcast(SETTLE, request.lora_int_id, refusal is None, busy)
    verdicts.keep_only(set.intersection(*map(set, held)))
    if refusal:
        raise AdapterRefused(*refusal).of(request.lora_name)
    salt = verdicts.salts.of(request, " ".join(reply.pop("stamp", "") for reply in replies))
    verdicts.record(request, verdict := Verdict(**replies[-1], salt=salt))
    return verdict
