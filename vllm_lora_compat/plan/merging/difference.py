"""A merged weight's difference from the base's: as factors if it truly is of low rank."""

import torch
from torch import Tensor

HIGHEST_RANK = 256
# Of the merged weight's norm. A few dozen roundings of float32; one of bfloat16 is 500 times more.
_ROUNDING = 4e-6
_SPARE = 8  # directions beyond the rank, so that a random sketch finds all of it


def factors_of(base: Tensor, merged: Tensor) -> tuple[Tensor, Tensor] | None:
    """Of rank 0 where nothing changed. None unless they are exact, and half the size of the weight."""
    change, noise = merged - base, _ROUNDING * merged.norm()
    rows, columns = change.shape
    highest = min(HIGHEST_RANK, rows * columns // (2 * (rows + columns)))
    for rank in sorted({min(32, highest), highest}):
        sketch = change @ torch.randn(columns, rank + _SPARE, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(sketch)[0]
        basis = torch.linalg.qr(change @ torch.linalg.qr(change.t() @ basis)[0])[0]
        left, values, a = torch.linalg.svd(basis.t() @ change, full_matrices=False)
        beyond = values.double().square().flip(0).cumsum(0).flip(0).sqrt()
        if (found := int((beyond > noise / 2).sum())) > rank:
            continue
        root = values[:found].sqrt()
        a, b = a[:found] * root[:, None], basis @ left[:, :found] * root
        if torch.addmm(change, b, a, alpha=-1).norm() <= noise:
            return a, b
    return None
