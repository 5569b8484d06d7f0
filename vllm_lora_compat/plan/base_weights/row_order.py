"""What the engine did to a weight as it loaded it, found by comparing the two."""

import torch
from torch import Tensor

from vllm_lora_compat.refusal import MERGE_OR_PARTIAL, AdapterRefused, Code

_ROUNDING = 0.01  # bfloat16 keeps three digits


def order_of(live: Tensor, saved: Tensor, rows: Tensor) -> Tensor | None:
    """The row of `saved` that each row of `live` is, where `rows` are the ones that they should be.

    None where the two are unrelated: a trainer has moved the weights, or a kernel has repacked them.
    """
    expected = saved[rows]
    if torch.equal(live, expected):
        return rows
    if live.ndim == 2 and (order := _matching_rows(live, saved)) is not None:
        return order
    if torch.equal(live.sort().values, expected.sort().values):
        raise _changed("reorders the values of")
    if _is_rescaled(live.float(), expected.float()):
        raise _changed("rescales")
    return None


def _matching_rows(live: Tensor, saved: Tensor) -> Tensor | None:
    places = {_key(row): index for index, row in enumerate(saved)}
    order = [places.get(_key(row), -1) for row in live]
    return None if -1 in order else torch.tensor(order)


def _key(row: Tensor) -> int:
    return hash(row.float().numpy().tobytes())


def _is_rescaled(live: Tensor, saved: Tensor) -> bool:
    """By a factor and an offset that are far from doing nothing, and that leave only rounding."""
    ours, theirs = (tensor.flatten() - tensor.mean() for tensor in (live, saved))
    factor = (ours @ theirs / (theirs @ theirs)).nan_to_num(0, 0, 0)
    rounding = _ROUNDING * live.norm()
    return bool((ours - factor * theirs).norm() <= rounding and (live - saved).norm() > 3 * rounding)


def _changed(verb: str) -> AdapterRefused:
    cause = f"the engine {verb} this weight as it loads it"
    return AdapterRefused(Code.UNSUPPORTED_LAYER, cause, MERGE_OR_PARTIAL)
