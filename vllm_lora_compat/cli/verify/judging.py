"""Decides from four sets of answers whether a server applies an adapter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MATCHES, IGNORED, DIFFERS, CANNOT_TELL = "matches", "ignored", "differs", "cannot tell"
# Why it cannot tell.
FEW_PROBES, NO_REFERENCE, OTHER_BASE = "few probes", "no reference", "other base"
WEAK_EFFECT, ALIKE_ANSWERS = "weak effect", "alike answers"
LEAST_NOISE = 1e-3
LEAST_PROBES = 4
CLEAR = 4  # how many times the noise a difference must be, to count
Answers = Sequence[Sequence[float]]  # a few numbers for each probe, or none where it is of no use


@dataclass(frozen=True)
class Judgement:
    verdict: str
    effect: float | None  # how far the adapter moves PEFT's answers; None if it changes their form
    noise: float  # how far a right server may be from PEFT
    error: float | None  # how far this one is, with the adapter
    spread: float | None  # how far PEFT's answers are from their mean over the probes
    usable_probes: int
    reason: str | None  # why it cannot tell


@dataclass(frozen=True)
class Rounding:
    """How far bfloat16 moves PEFT's answers. Each head magnifies the same noise by its own factor."""

    tuned: float
    base: float


def distance(first: Answers, second: Answers) -> float:
    """The root mean square difference. A probe that either side left empty does not count."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if len(a) and len(b)]
    if not pairs or any(len(a) != len(b) for a, b in pairs):
        return math.inf
    squares = [(x - y) * (x - y) for a, b in pairs for x, y in zip(a, b, strict=True)]
    mean = sum(squares) / len(squares)
    return math.inf if math.isnan(mean) else math.sqrt(mean)


def judge(
    served: Answers,
    served_base: Answers,
    peft: Answers,
    peft_base: Answers | None,
    rounding: Rounding | None = None,
) -> Judgement:
    """`peft_base` is None where the base model has no answer to compare. `rounding` is for a new head."""
    peft = _where_answered(peft, served)
    probes, spread = _count(peft), _spread(peft)
    effect = distance(peft, served_base if peft_base is None else peft_base)
    error, moved = distance(served, peft), distance(served, served_base)
    base_error = None if peft_base is None else distance(served_base, peft_base)
    noise = max(_noise(base_error, rounding), LEAST_NOISE)
    # A new head's effect may be any size. Probes that cannot be told apart cannot tell adapters apart.
    signal = min(effect, spread)

    if probes < LEAST_PROBES:
        reason: str | None = FEW_PROBES
    elif math.isinf(spread):
        reason = NO_REFERENCE
    elif peft_base is not None and (doubt := _doubt_about_base(served_base, peft_base)):
        reason = doubt
    elif signal < CLEAR * noise:
        reason = WEAK_EFFECT if effect < CLEAR * noise else ALIKE_ANSWERS
    else:
        reason = None

    if reason:
        verdict = CANNOT_TELL
    elif error <= min(3 * noise, signal / 2):
        verdict = MATCHES
    else:
        verdict = IGNORED if moved <= min(2 * noise, signal / 4) else DIFFERS
    return Judgement(
        verdict, _finite(effect), _finite(noise) or 0.0, _finite(error), _finite(spread), probes, reason
    )


def _noise(base_error: float | None, rounding: Rounding | None) -> float:
    if rounding is None:
        return base_error or 0.0
    if base_error is None or not 0 < rounding.base < math.inf:
        return 2 * rounding.tuned  # a real server also rounds its weights, and inside each layer
    return base_error if math.isinf(base_error) else base_error * rounding.tuned / rounding.base


def _doubt_about_base(served: Answers, peft: Answers) -> str | None:
    peft = _where_answered(peft, served)
    if _count(peft) < LEAST_PROBES:
        return FEW_PROBES
    error = distance(served, peft)
    return OTHER_BASE if math.isinf(error) or error > max(_spread(peft) / CLEAR, LEAST_NOISE) else None


def _where_answered(answers: Answers, others: Answers) -> Answers:
    return [answer if len(other) else [] for answer, other in zip(answers, others, strict=True)]


def _count(answers: Answers) -> int:
    return sum(len(answer) > 0 for answer in answers)


def _spread(answers: Answers) -> float:
    rows = [answer for answer in answers if len(answer)]
    mean = [sum(column) / len(rows) for column in zip(*rows, strict=True)]
    return distance(rows, [mean] * len(rows))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
