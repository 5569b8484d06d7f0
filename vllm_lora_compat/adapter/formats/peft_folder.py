"""The folder that PEFT's `save_pretrained` writes."""

from pathlib import Path

from torch import Tensor

from vllm_lora_compat.adapter.formats.format import Format
from vllm_lora_compat.adapter.readers import find, read_json, read_tensors
from vllm_lora_compat.refusal import AdapterRefused, Code, list_names, printable

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def _recognises(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and find(folder, WEIGHTS) is not None


def _read_config(folder: Path) -> object:
    path = folder / CONFIG
    if not path.is_file():
        inside = sorted(found.parent.name for found in folder.glob(f"*/{CONFIG}"))
        remedy = "Give the folder that PEFT's save_pretrained wrote"
        remedy += f", such as one of those inside it: {list_names(inside)}." if inside else "."
        raise AdapterRefused(Code.NOT_FOUND, f"there is no {CONFIG} in {printable(folder)}", remedy)
    return read_json(path)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    path = find(folder, WEIGHTS)
    if path is None:
        cause = f"there is no {WEIGHTS[0]} or {WEIGHTS[1]} in {printable(folder)}"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Give the folder that PEFT's save_pretrained wrote.")
    return read_tensors(path)


FORMAT = Format((CONFIG, *WEIGHTS), _recognises, _read_config, _read_weights)
