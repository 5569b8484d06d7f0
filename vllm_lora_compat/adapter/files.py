"""The files in an adapter's folder."""

import contextlib
import inspect
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vllm_lora_compat.adapter import limits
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
# Object-store mounts may change a file's other fields while it stays the same.
CONTENT_FIELDS = ("st_size", "st_mtime_ns")
_COPY_AGAIN = "Download or copy the file again."
# Truncating a memory-mapped file kills the process that reads it. safetensors 0.8 can do without the map.
_READ: dict[str, Any] = {"backend": "pread"} if "backend" in inspect.signature(load_file).parameters else {}
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|pytorch_model_fsdp")


def read_config(folder: Path) -> object:
    path = folder / CONFIG
    if not path.is_file():
        inside = sorted(found.parent.name for found in folder.glob(f"*/{CONFIG}"))
        remedy = "Give the folder that PEFT's save_pretrained wrote"
        remedy += f", such as one of those inside it: {list_names(inside)}." if inside else "."
        raise AdapterRefused(Code.NOT_FOUND, f"there is no {CONFIG} in {printable(folder)}", remedy)
    _check_not_pointer(path)
    limits.check(f"the size of {CONFIG} in bytes", path.stat().st_size, limits.CONFIG_BYTES)
    try:
        text = path.read_bytes()
        values = sum(map(text.count, (b",", b"[", b"{")))
        limits.check(f"the number of values in {CONFIG}", values, limits.CONFIG_VALUES)
        config = json.loads(text)  # from bytes, json detects byte-order marks and UTF-16
    except AdapterRefused:
        raise
    except (OSError, ValueError, RecursionError) as error:
        cause = f"{CONFIG} cannot be read as JSON ({printable(error)})"
        raise AdapterRefused(Code.BAD_CONFIG, cause, "Correct the file, or copy it again.") from None
    limits.check(f"the depth of {CONFIG}", _depth(config), limits.CONFIG_DEPTH)
    return config


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [part for each in level for part in (each.values() if isinstance(each, dict) else each)]
    return depth


def stamp(folder: Path, fields: tuple[str, ...] = (*CONTENT_FIELDS, "st_ino", "st_ctime_ns")) -> str:
    """Differs once any file that holds the adapter has been written to or replaced."""
    marks = []
    for name in (CONFIG, *WEIGHTS, *VALUE_HEADS, *NEW_EMBEDDINGS):
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            marks.append(f"{name}:{[getattr(status, field) for field in fields]}")
    return ",".join(marks)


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
        _check_size(path, is_pickle)
        loaded: object = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path, **_READ)
    except AdapterRefused:
        raise
    except Exception as error:  # each reader has errors of its own
        why = "is damaged, or holds more than tensors" if is_pickle else f"is damaged ({printable(error)})"
        raise AdapterRefused(Code.BAD_FILE, f"{path.name} {why}", _COPY_AGAIN) from None
    if not isinstance(loaded, dict) or not all(map(_is_plain, loaded.values())):
        cause = f"{path.name} is not a plain table of tensors"
        raise AdapterRefused(Code.BAD_FILE, cause, "Save the adapter with PEFT's save_pretrained.")
    # A pickle can stretch a few stored numbers over any shape.
    limits.check_memory(path.name, sum(tensor.nbytes for tensor in loaded.values()))
    return {str(key): value.detach() for key, value in loaded.items()}


def _is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return not (value.is_meta or value.is_quantized or value.is_complex())


def _check_size(path: Path, is_pickle: bool) -> None:
    size = path.stat().st_size
    if not is_pickle:
        with path.open("rb") as file:
            index = int.from_bytes(file.read(8), "little")
            index = index if index < size else 0  # the reader will name the damage
            tensors = file.read(index if index <= limits.HEADER_BYTES else 0).count(b'"data_offsets"')
        limits.check("the number of tensors", tensors, limits.TENSORS)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            index = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".pkl"))
    else:
        index = 0
    limits.check(f"the size of the index of {path.name} in bytes", index, limits.HEADER_BYTES)
    limits.check_memory(path.name, size)


def check_side_files(folder: Path, findings: Findings, read_by_engine: tuple[str, ...] = ()) -> None:
    for name, content in SIDE_FILES.items():
        if name not in read_by_engine and _holds_tensors(folder / name):
            findings.fault(name, AdapterRefused(Code.SIDE_FILE, f"holds {content}", MERGE_OR_PARTIAL))
    known = {*WEIGHTS, *VALUE_HEADS, *SIDE_FILES}
    names = (path.name for suffix in ("safetensors", "bin", "pt") for path in folder.glob(f"*.{suffix}"))
    if others := sorted(name for name in names if name not in known and not _TRAINER_STATE.match(name)):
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
