"""What the front end, the core and the workers say to each other. An error would arrive as text alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from vllm_lora_compat.plan.convert.deriving import Name
from vllm_lora_compat.plan.memo import Values
from vllm_lora_compat.refusal import AdapterRefused

# The methods that workers gain, and those that the core gains.
STAGE, SETTLE, FINISH = "lora_compat_stage", "lora_compat_settle", "lora_compat_finish"
ADMIT, CANCEL, RELEASE = "lora_compat_admit", "lora_compat_cancel", "lora_compat_release"
FIRST_ADAPTED = "lora_compat_first"  # in a request's `extra_args`: the position of its invocation
SERVED, PARTIAL, REFUSED = "served", "partial", "refused"
Derived = dict[Name, tuple[bytes, Values]]  # each with the version that it is for


@dataclass(frozen=True)
class Refusal:
    code: str
    cause: str
    remedy: str

    @classmethod
    def of(cls, error: AdapterRefused) -> Refusal:
        return cls(error.code.value, error.cause, error.remedy)

    def error(self, adapter: str) -> AdapterRefused:
        return AdapterRefused(self.code, self.cause, self.remedy, adapter)


@dataclass(frozen=True)
class Verdict:
    """What requests to an accepted adapter must be held to."""

    vocabulary: int = 0  # 0 where the adapter was not ours to read
    answers_with_digit: bool = False
    salt: str = ""  # for the engine's caches, where other weights have gone by this adapter's name
    outcome: str = ""  # "" unless this very call loaded it
    changes_encoders: bool = False
    virtual_tokens: int = 0  # they have the ids after `vocabulary`
    invocation: Sequence[int] = ()


@dataclass(frozen=True)
class Demand:
    """What the core needs of each adapter, by id."""

    busy: frozenset[int] = frozenset()  # a request for it is unfinished, or about to arrive
    soon: frozenset[int] = frozenset()  # those of them that the next step could use
    released: frozenset[int] = frozenset()  # their names were unloaded
    removed: int = 0  # about to be, though it is busy


@dataclass(frozen=True)
class Order:
    """The core's `STAGE`. It starts a load, or asks after the one with this ticket."""

    ticket: str
    demand: Demand = Demand()
    waits: bool = True
    is_asleep: bool = False  # the base weights are off the device
    may_share: bool = False  # this reaches every worker, so they can divide the slow work
    reads_again: bool = False  # a worker has parked it, and they must all have one version
    collects: bool = False  # asks for what a worker offers the others
    gifts: Derived | None = None  # all that they offered


@dataclass(frozen=True)
class Staged:
    """A worker's answer to `STAGE`."""

    verdict: Verdict = Verdict()
    stamp: str = ""  # differs whenever the weights may
    refusal: Refusal | None = None
    is_pending: bool = False
    offer: Derived | None = None  # it has done its share. Empty until it is collected.


@dataclass(frozen=True)
class Holdings:
    """A worker's answer to `SETTLE`."""

    known: set[int]  # these need no new check
    ready: set[int]  # and these are in memory
    size: int = 0


@dataclass(frozen=True)
class Admitted:
    """The core's answer to `ADMIT`."""

    held: list[int] = field(default_factory=list)  # the front end asks again about any other adapter
    verdict: Verdict = Verdict()
    refusal: Refusal | None = None
    is_pending: bool = False
    cached_bytes: int = 0

    def to_wire(self) -> dict[str, object]:
        """The engine's channel carries plain data only."""
        return asdict(self)

    @classmethod
    def from_wire(cls, data: dict[str, Any]) -> Admitted:
        refusal = data["refusal"] and Refusal(**data["refusal"])
        return cls(
            data["held"], Verdict(**data["verdict"]), refusal, data["is_pending"], data["cached_bytes"]
        )
