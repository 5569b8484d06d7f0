"""An asynchronous front end asks after a load until it is done, so that the core never waits for it."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from vllm_lora_compat.adapter.digests import changed_while_read
from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.messages import ADMIT, CANCEL, LoadResult, Refusal

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest

_FIRST_DELAY, _LONGEST_DELAY = 0.002, 0.2  # seconds; each question is a call to every worker
_ENGINES_DIFFER = "Other data-parallel engines accepted it, so they differ until it loads on all."
Ask = Callable[..., Awaitable[Any]]
Record = Callable[[LoadResult], LoadResult]


@dataclass
class _Question:
    task: asyncio.Task[LoadResult]
    waiters: int = 0


_open: WeakKeyDictionary[object, dict[str, _Question]] = WeakKeyDictionary()  # by client and key


async def admit(client: object, adapter: LoRARequest, extras: str | None, record: Record) -> LoadResult:
    """Requests for one adapter share a question. The load is cancelled when none of them is left."""
    questions, key = _open.setdefault(client, {}), reading.load_key(adapter)
    if key not in questions or questions[key].task.done():
        questions[key] = _Question(asyncio.ensure_future(_ask_all(client, adapter, extras, key, record)))
    question = questions[key]
    question.waiters += 1
    try:
        return await asyncio.shield(question.task)
    finally:
        question.waiters -= 1
        if not question.waiters:
            question.task.cancel()
            if questions.get(key) is question:
                del questions[key]


async def _ask_all(
    client: Any, adapter: LoRARequest, extras: str | None, key: str, record: Record
) -> LoadResult:
    """Data-parallel engines each take their own time."""
    cores = (functools.partial(symbols.CALL_ONE_CORE.of(client), engine=each) for each in client.core_engines)
    replies = await asyncio.gather(*(_ask_one(ask, adapter, extras, key) for ask in cores))
    reply = next((each for each in replies if each.refusal), replies[0])
    if (
        not reply.refusal
        and len({each.info.digest for each in replies if each.info and each.info.has_files}) > 1
    ):
        reply = replace(reply, info=None, refusal=Refusal.of(changed_while_read()))
    if reply.refusal and any(each.outcome for each in replies):
        remedy = f"{reply.refusal.remedy} {_ENGINES_DIFFER}"
        reply = replace(reply, refusal=replace(reply.refusal, remedy=remedy))
    return record(reply)


async def _ask_one(ask: Ask, adapter: LoRARequest, extras: str | None, key: str) -> LoadResult:
    delay = _FIRST_DELAY
    try:
        # Shielded, since the engine's client does not expect a call to be given up.
        while (
            reply := LoadResult.from_wire(await asyncio.shield(ask(ADMIT, adapter, extras, key)))
        ).is_pending:
            await asyncio.sleep(delay)
            delay = min(1.3 * delay, _LONGEST_DELAY)
    except asyncio.CancelledError:
        await asyncio.shield(ask(CANCEL, key))
        raise
    return reply
