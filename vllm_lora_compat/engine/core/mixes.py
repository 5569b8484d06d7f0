"""Which mixes an engine drops to make room for another."""

from collections.abc import Mapping, Sequence

from vllm_lora_compat.adapter.mixes import MOST_LIVE, MOST_LIVE_FOR_EACH
from vllm_lora_compat.refusal import AdapterRefused, Code

Parts = tuple[int, ...]  # the ids of a mix's adapters
_AGAIN = "Send it again when some of their requests have finished."


def to_drop(new: Parts, idle: Mapping[int, Parts], busy: Sequence[Parts], may_refuse: bool) -> set[int]:
    """`idle` is by id, the least recently asked for first. One adapter's mixes cannot fill the engine."""
    dropped: set[int] = set()
    for part, limit in (*((part, MOST_LIVE_FOR_EACH) for part in new), (None, MOST_LIVE)):
        free = limit - 1 - sum(part is None or part in each for each in busy)
        if free < 0 and may_refuse:
            which = "" if part is None else " of one of its adapters"
            raise AdapterRefused(Code.NO_ROOM, f"{limit} other mixes{which} are in use", _AGAIN)
        alike = [i for i, each in idle.items() if i not in dropped and (part is None or part in each)]
        dropped.update(alike[: max(len(alike) - max(free, 0), 0)])
    return dropped


def id_is_taken() -> AdapterRefused:
    return AdapterRefused(Code.AMBIGUOUS, "another adapter or mix that is in use has its id", _AGAIN)
