"""Keeps what was derived from base weights, so that an evicted adapter comes back quickly."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

MAX_BYTES = 1 << 30


class Memo:
    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, tuple[Tensor, ...]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable, derive: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        if key not in self._values:
            self._values[key] = derive()
            self._bytes += sum(tensor.nbytes for tensor in self._values[key])
        self._values.move_to_end(key)
        while self._bytes > MAX_BYTES and len(self._values) > 1:
            self._bytes -= sum(tensor.nbytes for tensor in self._values.popitem(last=False)[1])
        return self._values[key]


def digest(*tensors: Tensor) -> bytes:
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.shape}{tensor.dtype}".encode())
        state.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return state.digest()
