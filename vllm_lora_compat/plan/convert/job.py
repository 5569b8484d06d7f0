"""What every step of planning one adapter works with."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_lora_compat.adapter.config import AdapterConfig
from vllm_lora_compat.plan.base_weights.checkpoint import unreadable
from vllm_lora_compat.plan.base_weights.pieces import Piece
from vllm_lora_compat.plan.convert.deriving import Derivations
from vllm_lora_compat.plan.description import Parameter, ServedModel, TargetModule
from vllm_lora_compat.refusal import AdapterRefused, Findings

CHUNK_ROWS = 4096  # bounds the temporaries when a whole table is compared


@dataclass(frozen=True)
class Job:
    config: AdapterConfig
    served: ServedModel
    findings: Findings
    derivations: Derivations = field(default_factory=Derivations)

    def changed_rows(self, saved: Tensor, base: Tensor) -> Tensor:
        """A mask of the rows that differ by more than the rounding of either dtype or the served one."""
        served = self.served.description.dtype
        masks = []
        for ours, theirs in zip(saved.split(CHUNK_ROWS), base.split(CHUNK_ROWS), strict=True):
            theirs = theirs.cpu()
            same = ours == theirs.to(ours.dtype)
            if ours.dtype != theirs.dtype:
                same |= ours.to(theirs.dtype) == theirs
            if served != ours.dtype:
                same |= ours.to(served) == theirs.to(served)
            masks.append(~same.reshape(len(ours), -1).all(1))
        return torch.cat(masks)

    def changed_in_pieces(
        self, target: TargetModule, parameter: Parameter, piece: Piece, saved: Tensor
    ) -> Tensor:
        """As `changed_rows`, for the rows that both have."""
        piece = piece.first(len(saved))

        def compare() -> Tensor:
            return self.changed_rows(piece.part_of(saved), piece.values)

        return self.over_workers(f"changed {parameter}", target, piece, compare) > 0

    def over_workers(
        self, what: str, target: TargetModule, piece: Piece, per_row: Callable[[], Tensor]
    ) -> Tensor:
        """Adds up each row's value over the pieces of that row. Zeros until the workers have been asked."""

        def own() -> Tensor:
            return piece.spread(per_row() if piece.values.numel() else torch.zeros(len(piece.rows)))

        if (total := self.derivations.total((what, target.name), own)) is None:
            return torch.zeros(piece.whole[0])
        if (joined := piece.joined(total)) is None:
            raise unreadable("they are in no file here, and the workers do not hold all of their rows")
        return joined

    def if_changed(self, target: TargetModule, parameter: Parameter, saved: Tensor | None) -> Tensor | None:
        """None for a saved copy of the base's own value, which needs no room."""
        if saved is None or (parameter == "bias" and not target.module.has_bias):
            return saved
        try:
            if piece := self.served.live_piece(target, parameter):
                is_like = (len(saved), saved[0].numel()) == piece.whole
                return (
                    None
                    if is_like and not self.changed_in_pieces(target, parameter, piece, saved).any()
                    else saved
                )
            base = self.served.base.read(target, parameter)
        except AdapterRefused:
            return saved  # applying it is right either way
        return saved if base.shape != saved.shape or self.changed_rows(saved, base).any() else None

    def base_bias(self, target: TargetModule, rows: int) -> Tensor:
        if not target.module.has_bias:
            return torch.zeros(rows)
        if piece := self.served.live_piece(target, "bias"):
            bias = self.over_workers("bias", target, piece, piece.values.flatten)[:rows]
        else:
            bias = self.served.base.read(target, "bias")[:rows].float()
        return torch.nn.functional.pad(bias, (0, rows - len(bias)))
