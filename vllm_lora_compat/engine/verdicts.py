"""Which adapters a front end or a core knows to be admitted."""

from __future__ import annotations

import uuid
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.ledger import Ledger
from vllm_lora_compat.engine.messages import Verdict

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest


class Salts:
    """The first weights under a name get no salt, so their hashes stay those that routers predict."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[str, str]] = {}  # the stamp and its salt
        self._first: dict[str, str | None] = {}  # stamps by name; None once an id has changed its weights
        self.emptied_for: set[str] = set()  # on a release whose cache takes no salts

    def of(self, request: LoRARequest, stamp: str) -> str:
        known = self._by_id.get(request.lora_int_id)
        if known and known[0] == stamp:
            return known[1]
        if known:
            self._first[request.lora_name] = None
        salt = "" if self._first.setdefault(request.lora_name, stamp) == stamp else uuid.uuid4().hex
        self._by_id[request.lora_int_id] = (stamp, salt)
        return salt


class Verdicts:
    """By adapter id, and only for the path that was checked."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Verdict]] = {}
        self.salts, self.ledger = Salts(), Ledger()

    def ids(self) -> list[int]:
        return list(self._known)

    def get(self, request: LoRARequest) -> Verdict | None:
        path, verdict = self._known.get(request.lora_int_id, ("", None))
        return verdict if path == reading.path_of(request) else None

    def settled(self, request: LoRARequest) -> Verdict | None:
        return None if symbols.LOAD_INPLACE.of(request) else self.get(request)

    def record(self, request: LoRARequest, verdict: Verdict) -> None:
        self._known[request.lora_int_id] = (reading.path_of(request), replace(verdict, outcome=""))

    def forget(self, lora_id: int) -> None:
        self._known.pop(lora_id, None)

    def keep_only(self, lora_ids: set[int]) -> None:
        self._known = {lora_id: known for lora_id, known in self._known.items() if lora_id in lora_ids}
