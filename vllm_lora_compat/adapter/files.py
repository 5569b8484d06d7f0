"""An adapter's folder as a whole: the files of its format, and those that trainers save beside them."""

import contextlib
import re
from pathlib import Path

from vllm_lora_compat.adapter import extras, formats
from vllm_lora_compat.adapter.formats.peft_folder import CONFIG as CONFIG
from vllm_lora_compat.adapter.formats.peft_folder import WEIGHTS as WEIGHTS
from vllm_lora_compat.adapter.readers import find as find
from vllm_lora_compat.adapter.readers import read_tensors as read_tensors
from vllm_lora_compat.refusal import MERGE_OR_PARTIAL, AdapterRefused, Code, Findings, list_names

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
_TRAINER_STATE = re.compile(
    r"training_args|optimizer|scheduler|scaler|rng_state|pytorch_model_fsdp|\d+_adapters"
)


def read_config(folder: Path) -> object:
    return formats.format_of(folder).read_config(folder)


def names() -> list[str]:
    """The files that reading an adapter may open, as patterns."""
    return [*formats.file_names(), *VALUE_HEADS, *SIDE_FILES, *extras.FILE_PATTERNS]


def stamp(folder: Path, fields: tuple[str, ...] = (*CONTENT_FIELDS, "st_ino", "st_ctime_ns")) -> str:
    """Differs once any file that holds the adapter has been written to or replaced."""
    marks = []
    for name in (*formats.file_names(), *VALUE_HEADS, *NEW_EMBEDDINGS):
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            marks.append(f"{name}:{[getattr(status, field) for field in fields]}")
    return ",".join(marks)


def check_side_files(folder: Path, findings: Findings, read_by_engine: tuple[str, ...] = ()) -> None:
    for name, content in SIDE_FILES.items():
        if name not in read_by_engine and _holds_tensors(folder / name):
            findings.fault(name, AdapterRefused(Code.SIDE_FILE, f"holds {content}", MERGE_OR_PARTIAL))
    known = {*formats.format_of(folder).files, *VALUE_HEADS, *SIDE_FILES}
    found = (path.name for suffix in ("safetensors", "bin", "pt") for path in folder.glob(f"*.{suffix}"))
    if others := sorted(name for name in found if name not in known and not _TRAINER_STATE.match(name)):
        findings.warnings.append(f"{list_names(others)} was not read, as PEFT does not read it")


def _holds_tensors(path: Path) -> bool:
    # LLaVA writes its side file even when nothing but the LoRA was trained.
    return path.is_file() and (path.stat().st_size > 4096 or bool(read_tensors(path)))
