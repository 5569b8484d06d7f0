"""The form that a file format takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor


@dataclass(frozen=True)
class Format:
    """One trainer's way to save an adapter. It gives the config and the keys in PEFT's terms."""

    files: tuple[str, ...]  # every file that it may read: these are hashed and downloaded
    recognises: Callable[[Path], bool]
    read_config: Callable[[Path], object]
    read_tensors: Callable[[Path], Mapping[str, Tensor]]
    trainer: str = ""  # empty for PEFT's own
