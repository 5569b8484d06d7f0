"""Where each version is kept once vLLM's cache has evicted it: in memory, on disk, or not at all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_lora_compat.engine.messages import Stored, StoreUpdate

WAITING_BYTES = 4 << 30  # of host memory, for unfinished requests' versions beyond vLLM's cache
MOST_ON_DISK = 4096


@dataclass(frozen=True)
class Limits:
    slots: int
    disk_bytes: int  # for each worker

    @property
    def soon(self) -> int:
        """A step may be scheduled while the one before it runs, so two steps' adapters may be needed soon."""
        return 2 * self.slots


def plan(stored: Mapping[int, Stored], in_use: Sequence[int], limits: Limits) -> StoreUpdate:
    """`stored` has the most recently asked for last, and `in_use` the next to be served first."""
    in_memory = {each for each, version in stored.items() if version.is_cached}
    in_memory |= {*in_use[: limits.soon], *list(stored)[-limits.slots :]}  # the last ones' requests are near
    in_use, room = [each for each in in_use if each in stored], WAITING_BYTES
    for each in (each for each in in_use if not stored[each].is_cached):
        if (room := room - stored[each].size) >= 0:
            in_memory.add(each)
    on_disk, room = set[int](), limits.disk_bytes
    for each in dict.fromkeys([*in_use, *reversed(list(stored))]):
        version = stored[each]
        is_due = version.on_disk or (version.can_spill and each not in in_memory)
        is_only_copy = each in in_memory and not version.in_memory
        if is_only_copy or (is_due and version.size <= room and len(on_disk) < MOST_ON_DISK):
            on_disk.add(each)
            room -= version.size
    return StoreUpdate(
        to_disk=frozenset(each for each in on_disk if not stored[each].on_disk),
        out_of_memory=frozenset(each for each in stored.keys() - in_memory if stored[each].in_memory),
        off_disk=frozenset(each for each in stored.keys() - on_disk if stored[each].on_disk),
    )


def joined(by_worker: Sequence[Stored]) -> Stored:
    return Stored(
        max(each.size for each in by_worker),
        any(each.is_cached for each in by_worker),
        all(each.in_memory for each in by_worker),
        all(each.on_disk for each in by_worker),
        all(each.can_spill for each in by_worker),
    )
