"""What a worker and the process that runs PEFT say to each other."""

import json
from dataclasses import astuple, dataclass
from multiprocessing.connection import Connection

import torch
from safetensors.torch import load, save
from torch import Tensor

from vllm_lora_compat import channel
from vllm_lora_compat.adapter.contents import Unmerged
from vllm_lora_compat.refusal import AdapterRefused


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]  # [out, in]
    has_bias: bool
    is_quantised: bool
    is_transposed: bool  # transformers' Conv1D
    is_wanted: bool = True  # False for one that PEFT only has to know of


@dataclass(frozen=True)
class MergeRequest:
    """Answered by a `Merged` for each wanted layer that PEFT adapts, and then None; or by a refusal."""

    unmerged: Unmerged
    layers: list[Layer]
    is_whole: bool  # the layers are all of them, in the model's order
    dtype: torch.dtype
    spare_bytes: int  # of host memory


@dataclass(frozen=True)
class Need:
    """Answered by that layer's `BaseWeight`."""

    name: str


@dataclass(frozen=True)
class Merged:
    name: str
    parts: dict[str, Tensor]  # fields of `SavedModule`


@dataclass(frozen=True)
class BaseWeight:
    weight: Tensor  # as [out, in]
    bias: Tensor  # zeros where the layer has none


Message = MergeRequest | Need | BaseWeight | Merged | AdapterRefused | None


def send(connection: Connection, message: Message) -> None:
    fields: dict[str, object] = {}
    tensors: dict[str, Tensor] = {}
    match message:
        case MergeRequest(unmerged, layers, is_whole, dtype, spare_bytes):
            parts = [(None, unmerged.shared), *unmerged.layers.items()]
            tensors = {json.dumps([layer, key]): t for layer, own in parts for key, t in own.items()}
            fields = {
                "values": unmerged.values,
                "saved": list(unmerged.layers),
                "layers": [*map(astuple, layers)],
            }
            fields |= {
                "is_whole": is_whole,
                "dtype": str(dtype).removeprefix("torch."),
                "spare_bytes": spare_bytes,
            }
        case Need(name):
            fields = {"name": name}
        case BaseWeight():
            tensors = vars(message)
        case Merged(name, tensors):
            fields = {"name": name}
        case AdapterRefused():
            fields = {"refusal": message.args}
    # Copies, since safetensors takes neither views nor tensors that share memory.
    payload = save({key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()})
    channel.send(connection, fields | {"kind": type(message).__name__}, payload)


def receive(connection: Connection) -> Message:
    fields, payload = channel.receive(connection)
    tensors = load(payload)
    match fields["kind"]:
        case "MergeRequest":
            unmerged = Unmerged(fields["values"], {name: {} for name in fields["saved"]})
            for name, tensor in sorted(tensors.items()):
                layer, key = json.loads(name)
                (unmerged.shared if layer is None else unmerged.layers[layer])[key] = tensor
            layers = [Layer(name, tuple(shape), *flags) for name, shape, *flags in fields["layers"]]
            dtype = getattr(torch, fields["dtype"])
            return MergeRequest(unmerged, layers, fields["is_whole"], dtype, fields["spare_bytes"])
        case "Need":
            return Need(fields["name"])
        case "BaseWeight":
            return BaseWeight(**tensors)
        case "Merged":
            return Merged(fields["name"], tensors)
        case "AdapterRefused":
            return AdapterRefused(*fields["refusal"])
    return None
