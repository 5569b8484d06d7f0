"""The folder that PEFT's `save_pretrained` writes."""

import re
from pathlib import Path

from torch import Tensor

from vllm_lora_compat.adapter.formats.format import Format
from vllm_lora_compat.adapter.readers import find, read_json, read_tensors
from vllm_lora_compat.refusal import AdapterRefused, Code, list_names, printable

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_FROM_TORCHTUNE = (
    f"Give the folder with the {CONFIG} and {WEIGHTS[0]} that torchtune's FullModelHFCheckpointer writes. "
    "For the models that get none, serve the merged weights that it saves."
)


def _recognises(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and find(folder, WEIGHTS) is not None


def _read_config(folder: Path) -> object:
    path = folder / CONFIG
    if not path.is_file():
        _check_for_the_like(folder, (CONFIG,))
        if find(folder, WEIGHTS) == folder / WEIGHTS[2]:
            cause = f"it has {WEIGHTS[2]}, as torchtune saves it, and no {CONFIG} gives its scale"
            raise AdapterRefused(Code.NOT_FOUND, cause, _FROM_TORCHTUNE)
        inside = sorted(found.parent.name for found in folder.glob(f"*/{CONFIG}"))
        remedy = "Give the folder that PEFT's save_pretrained wrote"
        remedy += f", such as one of those inside it: {list_names(inside)}." if inside else "."
        raise AdapterRefused(Code.NOT_FOUND, f"there is no {CONFIG} in {printable(folder)}", remedy)
    return read_json(path)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    path = find(folder, WEIGHTS)
    if path is None:
        _check_for_the_like(folder, WEIGHTS)
        cause = f"there is no {WEIGHTS[0]} or {WEIGHTS[1]} in {printable(folder)}"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Give the folder that PEFT's save_pretrained wrote.")
    tensors = read_tensors(path)
    if any(key.endswith(".lora_a.weight") for key in tensors):
        cause = f"{path.name} has torchtune's own keys, whose row order for q and k depends on the model"
        raise AdapterRefused(Code.UNKNOWN_TENSOR, cause, _FROM_TORCHTUNE)
    return tensors


def _check_for_the_like(folder: Path, wanted: tuple[str, ...]) -> None:
    """Refuses with what the folder has in place of a missing file."""
    if link := next((folder / name for name in wanted if (folder / name).is_symlink()), None):
        cause = f"{link.name} is a link to {printable(link.readlink())}, and no file is there"
        remedy = "Copy the folder with its links followed (cp -rL), or mount what they point to as well."
        raise AdapterRefused(Code.NOT_FOUND, cause, remedy)
    stem, suffixes = Path(wanted[0]).stem, {Path(name).suffix for name in wanted}
    names = sorted(path.name for path in folder.glob("*") if not path.name.startswith("."))
    alike = [name for name in names if stem in name.lower()]
    if shards := [name for name in alike if re.search(r"-\d+-of-\d+\.", name)]:
        remedy = f"PEFT does not read shards either. Save all of their tensors as one {wanted[0]}."
        raise AdapterRefused(Code.NOT_FOUND, f"its weights are in shards ({list_names(shards)})", remedy)
    lacking = f"there is no {wanted[0]} in {printable(folder)}"
    if alike:
        remedy = f"If that is the adapter's, and is complete, rename it to {wanted[0]}, keeping its format."
        raise AdapterRefused(Code.NOT_FOUND, f"{lacking}, but there is {list_names(alike)}", remedy)
    if wanted is WEIGHTS and (others := [name for name in names if Path(name).suffix in suffixes]):
        remedy = "Give the folder that PEFT's save_pretrained wrote."
        raise AdapterRefused(Code.NOT_FOUND, f"{lacking}, only {list_names(others)}", remedy)


FORMAT = Format((CONFIG, *WEIGHTS), _recognises, _read_config, _read_weights)
