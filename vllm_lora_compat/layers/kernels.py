"""One launch for a slot layer, in code that the engine does not compile."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


class Kernel:
    """A function without side effects. Its plain form is the reference, and runs until `fuse` is called."""

    def __init__(self, plain: Callable[..., Tensor]) -> None:
        self.plain = plain
        self._fused: Callable[..., Tensor] | None = None

    @property
    def is_fused(self) -> bool:
        return self._fused is not None

    def fuse(self) -> None:
        self._fused = torch.compile(self.plain, dynamic=True)

    def unfuse(self) -> None:
        self._fused = None

    def __call__(self, *operands: object) -> Tensor:
        if self._fused is not None:
            try:
                return self._fused(*operands)
            except torch._dynamo.exc.TorchDynamoException as error:  # inside a step it would stop the engine
                logger.warning("%s could not be compiled, and runs unfused: %r", self.plain.__name__, error)
                self.unfuse()
        return self.plain(*operands)
