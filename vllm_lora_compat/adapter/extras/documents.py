"""The small files in a folder. Trainers differ, so a value of another type counts as none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from vllm_lora_compat import settings
from vllm_lora_compat.adapter import readers
from vllm_lora_compat.adapter.readers import JsonObject
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

_Value = TypeVar("_Value")
COPY_AGAIN = "Correct the file, or copy it again."


def value_of(fields: Mapping[str, object], name: str, kind: type[_Value]) -> _Value:
    return value if isinstance(value := fields.get(name), kind) else kind()


def is_present(path: Path) -> bool:
    """Raises a refusal where something has this name but cannot be the file that was saved."""
    if not os.path.lexists(path):
        return False
    name = printable(path.name)
    if not path.is_file():
        what = "is not a regular file" if path.exists() else "is a link to a file that is not there"
        remedy = "Copy the folder again with the files that its links point to (`cp -rL`)."
        raise AdapterRefused(Code.BAD_FILE, f"{name} {what}", remedy)
    try:
        with path.open("rb") as file:
            start = file.read(len(readers.LFS_POINTER))
    except OSError as error:
        cause = f"{name} cannot be opened ({error.strerror})"
        raise AdapterRefused(Code.BAD_FILE, cause, "Let the engine's user read it.") from None
    if start == readers.LFS_POINTER:
        cause = f"{name} is a Git LFS pointer, not the file itself"
        raise AdapterRefused(Code.BAD_FILE, cause, "Run `git lfs pull` in the adapter's folder.")
    if not start and path.name != "merges.txt":  # a tokenizer may have no merges
        raise AdapterRefused(Code.BAD_FILE, f"{name} is empty", COPY_AGAIN)
    return True


def refuse(refusal: AdapterRefused, findings: Findings) -> None:
    """Raises it, except in partial mode, where the caller goes on without that part of the folder."""
    if settings.mode() != "partial":
        raise refusal
    findings.warnings.append(f"left out: {refusal.cause}")


class Documents:
    """A file that is absent reads as None. One that is damaged raises a refusal that names it."""

    def __init__(self, folder: Path, findings: Findings) -> None:
        self.folder, self._findings = folder, findings
        self._read: dict[str, object] = {}

    def read(self, name: str) -> object:
        if name not in self._read:
            try:
                self._read[name] = self._parse(self.folder / name)
            except AdapterRefused as refusal:
                self.refuse(refusal)
        return self._read.setdefault(name, None)

    def fields(self, name: str) -> JsonObject:
        if not isinstance(found := self.read(name), dict | None):
            self.refuse(AdapterRefused(Code.BAD_CONFIG, f"{name} is not a JSON object", COPY_AGAIN))
        return found if isinstance(found, dict) else {}

    def refuse(self, refusal: AdapterRefused) -> None:
        refuse(refusal, self._findings)

    @staticmethod
    def _parse(path: Path) -> object:
        if not is_present(path):
            return None
        if (found := readers.read_json(path)) is None or isinstance(found, str | int | float):
            raise AdapterRefused(Code.BAD_CONFIG, f"{path.name} holds no settings", COPY_AGAIN)
        return found
