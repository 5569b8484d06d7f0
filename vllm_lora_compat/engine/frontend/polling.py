"""An asynchronous front end asks after a load until it is done, so that the core never waits for it."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.messages import ADMIT, CANCEL, Admitted

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest

_FIRST_DELAY, _LONGEST_DELAY = 0.002, 0.2  # seconds; each question is a call to every worker
_ENGINES_DIFFER = "Other data-parallel engines accepted it, so they differ until it loads on all."
Ask = Callable[..., Awaitable[Any]]
Record = Callable[[Admitted], Admitted]


@dataclass
class _Question:
    task: asyncio.Task[Admitted]
    waiters: int = 0


_open: WeakKeyDictionary[object, dict[str, _Question]] = WeakKeyDictionary()  # by client and ticket


async def admit(client: object, adapter: LoRARequest, record: Record) -> Admitted:
    """Requests for one adapter share a question. The load is cancelled when none of them is left."""
    questions, ticket = _open.setdefault(client, {}), reading.ticket_for(adapter)
    if ticket not in questions or questions[ticket].task.done():
        questions[ticket] = _Question(asyncio.ensure_future(_ask_all(client, adapter, ticket, record)))
    question = questions[ticket]
    question.waiters += 1
    try:
        return await asyncio.shield(question.task)
    finally:
        question.waiters -= 1
        if not question.waiters:
            question.task.cancel()
            if questions.get(ticket) is question:
                del questions[ticket]


async def _ask_all(client: Any, adapter: LoRARequest, ticket: str, record: Record) -> Admitted:
    """Data-parallel engines each take their own time."""
    cores = (functools.partial(symbols.CALL_ONE_CORE.of(client), engine=each) for each in client.core_engines)
    replies = await asyncio.gather(*(_ask_one(ask, adapter, ticket) for ask in cores))
    reply = next((each for each in replies if each.refusal), replies[0])
    if reply.refusal and any(each.verdict.outcome for each in replies):
        remedy = f"{reply.refusal.remedy} {_ENGINES_DIFFER}"
        reply = replace(reply, refusal=replace(reply.refusal, remedy=remedy))
    return record(reply)


async def _ask_one(ask: Ask, adapter: LoRARequest, ticket: str) -> Admitted:
    delay = _FIRST_DELAY
    try:
        # Shielded, since the engine's client does not expect a call to be given up.
        while (reply := Admitted.from_wire(await asyncio.shield(ask(ADMIT, adapter, ticket)))).is_pending:
            await asyncio.sleep(delay)
            delay = min(1.3 * delay, _LONGEST_DELAY)
    except asyncio.CancelledError:
        await asyncio.shield(ask(CANCEL, ticket))
        raise
    return reply
