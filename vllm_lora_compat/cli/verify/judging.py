"""Decides from four sets of answers whether a server applies an adapter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MATCHES, IGNORED, DIFFERS, CANNOT_TELL = "matches", "ignored", "differs", "cannot tell"
LEAST_NOISE = 1e-3
ASSUMED_NOISE = 0.02  # about bfloat16's, for a head that the base model lacks
Answers = Sequence[Sequence[float]]  # a few numbers for each probe


@dataclass(frozen=True)
class Judgement:
    verdict: str
    effect: float | None  # how far the adapter moves PEFT's answers; None if it changes their form
    noise: float  # how far the server is from PEFT without the adapter
    error: float | None  # and with it


def distance(first: Answers, second: Answers) -> float:
    """The root mean square difference. A probe that either side left empty does not count."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if len(a) and len(b)]
    if not pairs or any(len(a) != len(b) for a, b in pairs):
        return math.inf
    squares = [(x - y) ** 2 for a, b in pairs for x, y in zip(a, b, strict=True)]
    mean = sum(squares) / len(squares)
    return math.inf if math.isnan(mean) else math.sqrt(mean)


def judge(served: Answers, served_base: Answers, peft: Answers, peft_base: Answers | None) -> Judgement:
    """`peft_base` is None where the base model's answer is random, and so differs between the two."""
    noise = ASSUMED_NOISE if peft_base is None else max(distance(served_base, peft_base), LEAST_NOISE)
    effect = distance(peft, served_base if peft_base is None else peft_base)
    error, moved = distance(served, peft), distance(served, served_base)
    if not effect >= 4 * noise or math.isinf(noise):
        verdict = CANNOT_TELL
    elif error <= min(3 * noise, effect / 2):
        verdict = MATCHES
    else:
        verdict = IGNORED if moved <= min(2 * noise, effect / 4) else DIFFERS
    return Judgement(verdict, _finite(effect), _finite(noise) or 0.0, _finite(error))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
