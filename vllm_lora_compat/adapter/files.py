"""The files in an adapter's folder."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from vllm_lora_compat.refusal import MERGE_OR_PARTIAL, AdapterRefused, Code, Findings, list_names, printable

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
VALUE_HEADS = ("value_head.safetensors", "value_head.bin")
NEW_EMBEDDINGS = ("new_embeddings.safetensors", "new_embeddings.bin")
# PEFT reads none of these, but the model that was trained needs them.
SIDE_FILES = {
    "vit.safetensors": "a trained vision tower",
    "non_lora_trainables.bin": "trained projector weights",
    "mm_projector.bin": "trained projector weights",
    "trainable_params.bin": "trained embedding and norm weights",
    **dict.fromkeys(NEW_EMBEDDINGS, "embeddings of added tokens, which this engine cannot read"),
}
_COPY_AGAIN = "Download or copy the file again."


def read_config(folder: Path) -> object:
    path = folder / CONFIG
    if not path.is_file():
        inside = sorted(found.parent.name for found in folder.glob(f"*/{CONFIG}"))
        remedy = "Give the folder that PEFT's save_pretrained wrote"
        remedy += f", such as one of those inside it: {list_names(inside)}." if inside else "."
        raise AdapterRefused(Code.NOT_FOUND, f"there is no {CONFIG} in {printable(folder)}", remedy)
    _check_not_pointer(path)
    try:
        return json.loads(path.read_bytes())  # from bytes, json detects byte-order marks and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        cause = f"{CONFIG} cannot be read as JSON ({printable(error)})"
        raise AdapterRefused(Code.BAD_CONFIG, cause, "Correct the file, or copy it again.") from None


def find(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_weights(folder: Path) -> dict[str, Tensor]:
    path = find(folder, WEIGHTS)
    if path is None:
        cause = f"there is no {WEIGHTS[0]} or {WEIGHTS[1]} in {printable(folder)}"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Give the folder that PEFT's save_pretrained wrote.")
    return read_tensors(path)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors may be views of the file: copy whatever is kept."""
    _check_not_pointer(path)
    is_pickle = path.suffix != ".safetensors"
    try:
        loaded: object = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
    except Exception as error:  # each reader has errors of its own
        why = "is damaged, or holds more than tensors" if is_pickle else f"is damaged ({printable(error)})"
        raise AdapterRefused(Code.BAD_FILE, f"{path.name} {why}", _COPY_AGAIN) from None
    if not isinstance(loaded, dict) or not all(isinstance(value, Tensor) for value in loaded.values()):
        cause = f"{path.name} is not a plain table of tensors"
        raise AdapterRefused(Code.BAD_FILE, cause, "Save the adapter with PEFT's save_pretrained.")
    return {str(key): value.detach() for key, value in loaded.items()}


def check_side_files(folder: Path, findings: Findings, read_by_engine: tuple[str, ...] = ()) -> None:
    for name, content in SIDE_FILES.items():
        if name not in read_by_engine and _holds_tensors(folder / name):
            findings.fault(name, AdapterRefused(Code.SIDE_FILE, f"holds {content}", MERGE_OR_PARTIAL))
    known = {*WEIGHTS, *VALUE_HEADS, *SIDE_FILES}
    if others := sorted(path.name for path in folder.glob("*.safetensors") if path.name not in known):
        findings.warnings.append(f"{list_names(others)} was not read, as PEFT does not read it")


def _holds_tensors(path: Path) -> bool:
    # LLaVA writes its side file even when nothing but the LoRA was trained.
    return path.is_file() and (path.stat().st_size > 4096 or bool(read_tensors(path)))


def _check_not_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        cause = f"{path.name} cannot be opened ({error.strerror})"
        raise AdapterRefused(Code.BAD_FILE, cause, "Let the engine's user read it.") from None
    if start.startswith(b"version https://git-lfs"):
        cause = f"{path.name} is a Git LFS pointer, not the file itself"
        raise AdapterRefused(Code.BAD_FILE, cause, "Run `git lfs pull` in the adapter's folder.")
