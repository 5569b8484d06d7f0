"""What filling a slot did to a dummy step, and whether two ways to run that step agree on it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Seen = dict[str, Tensor]  # in the order that the step made them, each with a row for each request
PLAIN = 0.05  # a change is plain to see at this share of a typical value
NO_NUMBERS, NOT_FINITE = "cannot be seen in any finite output", "gives values that are not finite"


@dataclass(frozen=True)
class Change:
    """Of one tensor. Sizes are beyond what differs between two equal steps, as shares of a typical value."""

    own: float
    others: float
    usual: Tensor  # the row of the request with the adapter, while its slot is empty
    moved: Tensor  # what filling the slot adds to that

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.own + self.others)


def changes_of(before: Seen, seen: Seen, after: Seen) -> dict[str, Change]:
    """A dummy step may read memory that nothing wrote, so a tensor counts only if it is finite at rest."""
    changes = {}
    for name in (name for name in before if name in seen and name in after):
        usual, moved = before[name], seen[name] - before[name]
        if math.isfinite(drift := float((after[name] - usual).abs().max())):
            typical = usual.abs().median().clamp(min=0.01)
            own, *others = ((moved.abs().amax(1) - 4 * drift).clamp(min=0) / typical).tolist()
            changes[name] = Change(own, sum(others), usual[0], moved[0])
    return changes


def is_plain(changes: dict[str, Change]) -> bool:
    return any(change.is_finite and change.own > PLAIN for change in changes.values())


def fault_alone(changes: dict[str, Change]) -> str:
    """For a layer whose own output is seen, so that its effect is certain. "" if there is none."""
    if not changes or not all(change.is_finite for change in changes.values()):
        return NOT_FINITE if changes else NO_NUMBERS
    return (
        "has no effect" if not is_plain(changes) else "changes other requests" * _leaks([*changes.values()])
    )


def fault_of(reference: dict[str, Change], actual: dict[str, Change]) -> str:
    """Compared where both were seen. "" if there is none."""
    both = [name for name in reference if name in actual]
    if not (names := [name for name in both if reference[name].is_finite]):
        return NOT_FINITE if both else NO_NUMBERS
    expected, found = ([changes[name] for name in names] for changes in (reference, actual))
    if not all(change.is_finite for change in found):
        return NOT_FINITE
    if pairs := [pair for pair in zip(expected, found, strict=True) if pair[0].own > PLAIN]:
        if max(change.own for change in found) < max(change.own for change in expected) / 10:
            return "has no effect"
        # Rounding grows from layer to layer, so only the first tensor is held to the size of the change.
        if _differs(*pairs[0]) or any(_is_opposite(*pair) for pair in pairs):
            return "has another effect"
    return "changes other requests" * (_leaks(found) and not _leaks(expected))


def _differs(expected: Change, found: Change) -> bool:
    rounding = 4 * (found.usual - expected.usual).norm()
    return bool((found.moved - expected.moved).norm() > expected.moved.norm() / 2 + rounding)


def _is_opposite(expected: Change, found: Change) -> bool:
    return found.own > PLAIN and bool(torch.cosine_similarity(expected.moved, found.moved, 0) < -0.5)


def _leaks(changes: list[Change]) -> bool:
    # Not zero: a quantised layer may take one scale from all of its rows.
    return max(change.others for change in changes) > max(PLAIN, max(change.own for change in changes) / 2)
