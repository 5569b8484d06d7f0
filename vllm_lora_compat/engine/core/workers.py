"""Has every worker load an adapter before any request for it is scheduled."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.messages import SETTLE, STAGE, Demand, Order, Staged, Verdict
from vllm_lora_compat.engine.verdicts import Verdicts

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest


@dataclass
class Workers:
    verdicts: Verdicts
    broadcast: Callable[..., list[Any]]  # calls a method of every worker
    unfinished: Callable[[], Iterable[LoRARequest | None]]  # each request's adapter, in the order of service
    slots: int
    may_share: bool = False
    is_asleep: bool = False
    on_new_salt: Callable[[int, str], None] = lambda _id, _salt: None

    def line(self) -> dict[int, LoRARequest]:
        return {adapter.lora_int_id: adapter for adapter in self.unfinished() if adapter}

    def admit(self, request: LoRARequest) -> Verdict:
        """Raises the refusal."""
        request = self.verdicts.ledger.current(request)
        verdict = self.verdicts.settled(request) or self.load(
            request, reading.ticket_for(request), waits=True
        )
        assert verdict is not None
        return verdict

    def poll(self, request: LoRARequest, ticket: str) -> Verdict | None:
        """None while a worker is still loading it."""
        if (current := self.verdicts.ledger.current(request)) is not request:
            ticket = reading.ticket_for(current)
        return self.verdicts.settled(current) or self.load(current, ticket, waits=False)

    def load(self, request: LoRARequest, ticket: str, waits: bool) -> Verdict | None:
        is_parked = request.lora_int_id in (self.verdicts.ledger.unready or ())
        order = Order(ticket, self._demand(), waits, self.is_asleep, self.may_share, reads_again=is_parked)
        replies = self._stage(request, order)
        if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
            self.settle(ticket)
            raise refusal.error(request.lora_name)
        if any(reply.is_pending for reply in replies):
            return None
        self.verdicts.ledger.loaded(request, bool(replies[-1].verdict.outcome), is_awaited=not waits)
        self.settle(ticket, accepted=request.lora_int_id)
        verdict = replace(
            replies[-1].verdict,
            salt=self.verdicts.salts.of(request, " ".join(reply.stamp for reply in replies)),
            changes_encoders=any(reply.verdict.changes_encoders for reply in replies),  # on the first stage
        )
        self.verdicts.record(request, verdict)
        if verdict.outcome and verdict.salt:
            self.on_new_salt(request.lora_int_id, verdict.salt)
        return verdict

    def settle(self, ticket: str = "", accepted: int = 0, removed: int = 0) -> None:
        demand = self._demand(removed)
        demand = replace(demand, busy=demand.busy | {accepted} - {0})  # even if its name was just unloaded
        holdings = self.broadcast(SETTLE, ticket, accepted, demand)
        self.verdicts.keep_only(self.verdicts.ledger.note(demand, holdings))

    def before_removing(self, lora_id: int) -> None:
        if lora_id in self.line():
            self.settle(removed=lora_id)
        self.verdicts.forget(lora_id)
        self.verdicts.ledger.removed(lora_id)

    def _stage(self, request: LoRARequest, order: Order) -> list[Staged]:
        replies: list[Staged] = self.broadcast(STAGE, request, order)
        while any(reply.offer is not None for reply in replies):
            if any(reply.is_pending or reply.refusal for reply in replies):
                break
            offers = (
                reply.offer or {} for reply in self.broadcast(STAGE, request, replace(order, collects=True))
            )
            gifts = {name: result for offer in offers for name, result in offer.items()}
            replies = self.broadcast(STAGE, request, replace(order, gifts=gifts))
        return replies

    def _demand(self, removed: int = 0) -> Demand:
        return self.verdicts.ledger.demand(list(self.line()), self.slots, removed)
