"""What a core remembers of each adapter id, beyond its verdict and across evictions."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.messages import Demand, Holdings

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest

_ARRIVAL_SECONDS = 10  # from an admission to the request that it was for


@dataclass
class _Source:
    path: str
    superseded: set[int] = field(default_factory=set)  # hashes, as a trainer adds a path at every step
    reloads: int = 0  # done at admission, for calls that have yet to arrive


@dataclass
class Ledger:
    released: set[int] = field(default_factory=set)
    unready: set[int] | None = field(default_factory=set)  # not in the workers' memory; None if any may be
    cached_bytes: int = 0
    _sources: dict[int, _Source] = field(default_factory=dict)
    _awaited: dict[int, float] = field(default_factory=dict)  # until when

    def current(self, request: LoRARequest) -> LoRARequest:
        """A request that was made before a reload still names the old folder."""
        source = self._sources.get(request.lora_int_id)
        if symbols.LOAD_INPLACE.of(request) or not source:
            return request
        if hash(reading.path_of(request)) in source.superseded:
            request = copy.copy(request)
            request.lora_path = source.path
        return request

    def loaded(self, request: LoRARequest, is_new: bool, is_awaited: bool) -> None:
        path = reading.path_of(request)
        source = self._sources.setdefault(request.lora_int_id, _Source(path))
        if symbols.LOAD_INPLACE.of(request):
            source.superseded.add(hash(source.path))
            source.reloads += is_new
        source.superseded.discard(hash(path))
        source.path = path
        if is_awaited:
            self._awaited[request.lora_int_id] = time.monotonic() + _ARRIVAL_SECONDS

    def arrived(self, request: LoRARequest) -> LoRARequest:
        """What to pass on to the engine, which must not read the files again."""
        self._awaited.pop(request.lora_int_id, None)
        source = self._sources.get(request.lora_int_id)
        if not (source and source.reloads and symbols.LOAD_INPLACE.of(request)):
            return self.current(request)
        source.reloads -= 1
        request = copy.copy(request)
        request.load_inplace, request.lora_path = False, source.path
        return request

    def removed(self, lora_id: int) -> None:
        self._sources.pop(lora_id, None)
        self._awaited.pop(lora_id, None)

    def demand(self, line: Sequence[int], slots: int, removed: int = 0) -> Demand:
        """A step may run while the one before it finishes, so two steps' adapters count as soon."""
        self._awaited = {lora_id: end for lora_id, end in self._awaited.items() if end > time.monotonic()}
        busy, soon = (frozenset({*ids, *self._awaited}) for ids in (line, line[: 2 * slots]))
        return Demand(busy, soon, frozenset(self.released), removed)

    def note(self, demand: Demand, holdings: Sequence[Holdings]) -> set[int]:
        """Returns the adapters that every worker knows."""
        known = set.intersection(*(each.known for each in holdings))
        self.unready = (known | demand.busy) - set.intersection(*(each.ready for each in holdings))
        self.cached_bytes = max(each.size for each in holdings)
        for lora_id in self.released - demand.busy:
            self.released.remove(lora_id)
            self.removed(lora_id)
        return known
