"""One tensor-parallel worker's part of a base weight, for when no file holds the whole."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    values: Tensor  # always a matrix, so a bias is one column. It may be on the device.
    rows: Tensor  # of the whole, in rising order
    columns: Tensor
    whole: tuple[int, int]

    def first(self, rows: int) -> "Piece":
        held = int((self.rows < rows).sum())
        whole = min(rows, self.whole[0]), self.whole[1]
        return replace(self, values=self.values[:held], rows=self.rows[:held], whole=whole)

    def t(self) -> "Piece":
        return Piece(self.values.t(), self.columns, self.rows, (self.whole[1], self.whole[0]))

    def part_of(self, whole: Tensor) -> Tensor:
        """The same part of another tensor."""
        rows = whole.reshape(len(whole), -1)[self.rows]
        return rows if len(self.columns) == self.whole[1] else rows[:, self.columns]

    def spread(self, per_row: Tensor) -> Tensor:
        """For each row of the whole, its value and how many of its columns went into that."""
        spread = torch.zeros(2, self.whole[0], dtype=torch.float64)
        spread[0, self.rows], spread[1, self.rows] = per_row.cpu().double(), len(self.columns)
        return spread

    def joined(self, total: Tensor) -> Tensor | None:
        """From the sum of every worker's `spread`. Some rows are on several; None if one is on none."""
        return (total[0] * (self.whole[1] / total[1])).float() if total[1].all() else None
