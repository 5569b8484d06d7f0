"""Keeps what was derived from base weights, so that an evicted adapter comes back quickly."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable

import torch
from torch import Tensor

MAX_BYTES = 1 << 30
Values = tuple[Tensor, ...]


class Memo:
    """One version for each key, so that an adapter that is updated all day takes no more room."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[bytes, Values]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def find(self, key: Hashable, version: bytes) -> Values | None:
        found, values = self._kept.get(key, (None, None))
        return values if found == version else None

    def keep(self, key: Hashable, version: bytes, values: Values) -> None:
        with self._lock:
            self._bytes += _size(values) - _size(self._kept.pop(key, (b"", ()))[1])
            self._kept[key] = version, values
            while self._bytes > MAX_BYTES:
                self._bytes -= _size(self._kept.popitem(last=False)[1][1])


def _size(values: Values) -> int:
    return sum(tensor.nbytes for tensor in values)


def digest(*tensors: Tensor) -> bytes:
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.shape}{tensor.dtype}".encode())
        state.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return state.digest()
