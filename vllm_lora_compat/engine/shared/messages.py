"""What the workers answer the core, and the core the front end. An error would arrive as text alone."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from vllm_lora_compat.refusal import AdapterRefused

STAGE, SETTLE = "lora_compat_stage", "lora_compat_settle"  # the methods that workers gain
ADMIT = "lora_compat_admit"  # the method that the core gains
SERVED, PARTIAL, REFUSED = "served", "partial", "refused"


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


@dataclass(frozen=True)
class Staged:
    """A worker's answer to `STAGE`."""

    verdict: Verdict = Verdict()
    stamp: str = ""  # differs whenever the weights may
    refusal: Refusal | None = None


@dataclass(frozen=True)
class Admitted:
    """The core's answer to `ADMIT`."""

    held: list[int]  # the front end asks again about any other adapter
    verdict: Verdict = Verdict()
    refusal: Refusal | None = None

    def to_wire(self) -> dict[str, object]:
        """The engine's channel carries plain data only."""
        return asdict(self)

    @classmethod
    def from_wire(cls, data: dict[str, Any]) -> Admitted:
        return cls(data["held"], Verdict(**data["verdict"]), data["refusal"] and Refusal(**data["refusal"]))
