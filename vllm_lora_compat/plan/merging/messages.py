"""What a worker and the process that runs PEFT say to each other."""

import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from vllm_lora_compat.adapter.contents import Unmerged


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]  # [out, in]
    has_bias: bool
    is_quantised: bool
    is_transposed: bool  # transformers' Conv1D
    is_wanted: bool = True  # False for one that PEFT only has to know of


@dataclass(frozen=True)
class Order:
    """Answered by a `Merged` for each wanted layer that PEFT adapts, and then None; or by a refusal."""

    unmerged: Unmerged
    layers: list[Layer]
    is_whole: bool  # the layers are all of them, in the model's order
    dtype: torch.dtype
    spare_bytes: int  # of host memory


@dataclass(frozen=True)
class Need:
    """Answered by that layer's base weight, as [out, in], and its bias or zeros."""

    name: str


@dataclass(frozen=True)
class Merged:
    name: str
    parts: dict[str, Tensor]  # fields of `SavedModule`


def send(connection: Connection, message: object) -> None:
    """Not by `Connection.send`, through which torch would move tensors to shared memory."""
    connection.send_bytes(pickle.dumps(message))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
