"""Has every worker load an adapter before any request for it is scheduled."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine.shared.messages import SETTLE, STAGE, Staged, Verdict
from vllm_lora_compat.engine.shared.verdicts import Verdicts

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest

Broadcast = Callable[..., list[Any]]  # calls a method of every worker


def admit(
    verdicts: Verdicts, request: LoRARequest, broadcast: Broadcast, running: Iterable[LoRARequest | None]
) -> Verdict:
    """`running` yields the adapter, or None, of each unfinished request. Raises the refusal."""
    if verdicts.is_settled(request) and (known := verdicts.get(request)):
        return known
    replies: list[Staged] = broadcast(STAGE, request)
    refusal = next((reply.refusal for reply in replies if reply.refusal), None)
    busy = sorted({other.lora_int_id for other in running if other})
    held: list[list[int]] = broadcast(SETTLE, request.lora_int_id, refusal is None, busy)
    verdicts.keep_only(set.intersection(*map(set, held)))
    if refusal:
        raise refusal.error(request.lora_name)
    salt = verdicts.salts.of(request, " ".join(reply.stamp for reply in replies))
    changes_encoders = any(reply.verdict.changes_encoders for reply in replies)  # on a pipeline's first stage
    verdict = replace(replies[-1].verdict, salt=salt, changes_encoders=changes_encoders)
    verdicts.record(request, verdict)
    return verdict
