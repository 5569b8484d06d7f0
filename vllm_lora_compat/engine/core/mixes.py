"""Which mixes an engine drops to make room for another."""

from collections.abc import Mapping, Sequence

from vllm_lora_compat.adapter.mixes import KEPT_FOR_OTHERS, MOST_LIVE, MOST_LIVE_FOR_EACH
from vllm_lora_compat.refusal import AdapterRefused, Code

Parts = tuple[int, ...]  # the ids of a mix's adapters
_AGAIN = "Send it again when some of their requests have finished."


def check_room(new: Parts, busy: Sequence[Parts]) -> None:
    """The last places are for adapters that have no mix in use, so that a few cannot fill the engine."""
    alike = max(sum(part in each for each in busy) for part in new)
    if alike >= MOST_LIVE_FOR_EACH:
        raise AdapterRefused(Code.BUSY, f"{alike} other mixes of one of its adapters are in use", _AGAIN)
    if len(busy) >= MOST_LIVE - KEPT_FOR_OTHERS * bool(alike):
        raise AdapterRefused(Code.BUSY, f"{len(busy)} other mixes are in use", _AGAIN)


def to_drop(new: Parts, idle: Mapping[int, Parts], busy: Sequence[Parts]) -> set[int]:
    """`idle` is by id, the least recently asked for first."""
    dropped: set[int] = set()
    for part, limit in (*((part, MOST_LIVE_FOR_EACH) for part in new), (None, MOST_LIVE)):
        free = limit - 1 - sum(part is None or part in each for each in busy)
        alike = [i for i, each in idle.items() if i not in dropped and (part is None or part in each)]
        dropped.update(alike[: max(len(alike) - max(free, 0), 0)])
    return dropped


def id_is_taken() -> AdapterRefused:
    return AdapterRefused(Code.BUSY, "another adapter or mix that is in use has its id", _AGAIN)
