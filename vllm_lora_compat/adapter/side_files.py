"""Finds trained weights in files that PEFT does not read. Each is judged by its index, and never loaded."""

import re
import zipfile
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code, Findings, printable

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_INDEX_BYTES = 1 << 20  # the names of several thousand tensors
_FLOATS = re.compile(rb'(Float|Half|Double|BFloat16)Storage|float8|"dtype"\s*:\s*"B?F')
_OPTIMIZER = re.compile(rb"param_groups|exp_avg|last_epoch|growth_interval")
_MODEL_BESIDE_OPTIMIZER = re.compile(rb"\0(model|module|(model_)?state_dict)[qr]")  # as a pickle writes a key
_FACTORS = re.compile(rb"(?i)(?<![\w.])([\w.]+?)\.lora_(?:embedding_)?[ab]\b")
_WHOLE_MODEL = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.")
# For a file that cannot be read, as in a clone without Git LFS.
_TRAINER_STATE = re.compile(
    r"training_args|optimizer|scheduler|scaler|rng_state|pytorch_model_fsdp|\d+_adapters"
)
_REMEDY = f"{MERGE}, with those weights loaded first. If the answers do not depend on them, remove the file."


def check(folder: Path, known: Collection[str], adapted: Collection[str], findings: Findings) -> None:
    """`known` are the files that are read, and `adapted` the modules that the adapter changes."""
    found = (path for path in folder.iterdir() if path.suffix in SUFFIXES and path.name not in known)
    # macOS leaves a hidden file beside each one that it copies.
    paths = sorted(islice((path for path in found if path.name[0] != "."), limits.SIDE_FILES + 1))
    limits.check("the number of other files of tensors", len(paths), limits.SIDE_FILES)
    has_model, weights, models = (folder / "config.json").is_file(), [], set()
    leaves = {name.rpartition(".")[2].encode() + b".weight" for name in adapted}
    for path in (path for path in paths if not path.is_dir()):
        is_model = has_model and _WHOLE_MODEL.match(path.name)
        try:
            index = b"" if is_model else _index_of(path)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            if not _TRAINER_STATE.match(path.name):
                why = printable(getattr(error, "strerror", "") or error)
                cause = f"may hold trained weights, and cannot be read ({why})"
                findings.fault(
                    path.name, AdapterRefused(Code.SIDE_FILE, cause, "Copy it again, or remove it.")
                )
            continue
        if is_model or (has_model and b"base_model." not in index and any(leaf in index for leaf in leaves)):
            models.add(_without_numbers(path))
            findings.note("did not read a whole model that was saved beside it", path.name)
        elif _has_factors_of(adapted, index):
            findings.note("did not read another copy or checkpoint of its factors", path.name)
        elif _FLOATS.search(index) and (
            _MODEL_BESIDE_OPTIMIZER.search(index) or not _OPTIMIZER.search(index)
        ):
            weights.append(path)
    for path in (path for path in weights if _without_numbers(path) not in models):
        findings.fault(
            path.name, AdapterRefused(Code.SIDE_FILE, "holds weights that PEFT does not read", _REMEDY)
        )


def _has_factors_of(adapted: Collection[str], index: bytes) -> bool:
    """Factors of other modules alone, such as a tower's, are no copy. Prefixes differ among trainers."""
    found = {found[1].decode() for found in _FACTORS.finditer(index)}
    ends = {_end_of(name) for name in adapted}
    return bool(found) and (not adapted or not ends.isdisjoint(map(_end_of, found)))


def _end_of(name: str) -> tuple[str, ...]:
    """As in `layers.0.self_attn.q_proj`, without the wrappers of FSDP and the like."""
    return tuple(part for part in name.split(".") if not part.startswith("_"))[-4:]


def _without_numbers(path: Path) -> str:
    """Equal for the shards of one model."""
    return re.sub(r"\d+", "", path.name)


def _index_of(path: Path) -> bytes:
    """The start of the part that names the tensors. Empty for a file of another kind."""
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        return b""
    with path.open("rb") as file:
        start = file.read(_INDEX_BYTES)
    if start.startswith(b"version https://git-lfs"):
        raise OSError("it is a Git LFS pointer")
    if path.suffix == ".safetensors":
        return start[8 : 8 + int.from_bytes(start[:8], "little")]
    if not start.startswith(b"PK"):
        return start if start.startswith(b"\x80") else b""  # torch's earlier format begins with its pickles
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".pkl")):
            with archive.open(name) as index:
                return index.read(_INDEX_BYTES)
    return b""
