"""The small files in a folder. Trainers differ, so a value of another type counts as none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from vllm_lora_compat.adapter import limits, readers
from vllm_lora_compat.refusal import AdapterRefused, Findings, printable

_Value = TypeVar("_Value")


def value_of(fields: Mapping[str, object], name: str, kind: type[_Value]) -> _Value:
    return value if isinstance(value := fields.get(name), kind) else kind()


class Documents:
    def __init__(self, folder: Path, findings: Findings) -> None:
        self.folder, self._findings = folder, findings
        self._read: dict[str, object] = {}

    def read(self, name: str) -> object:
        if name not in self._read:
            try:
                path = self.folder / name
                self._read[name] = readers.read_json(path) if path.is_file() else None
            except AdapterRefused as refusal:
                self._read[name] = self._leave_out(refusal.cause)
        return self._read[name]

    def fields(self, name: str) -> dict[str, Any]:
        return found if isinstance(found := self.read(name), dict) else {}

    def template(self, path: Path) -> str:
        """One that is too long is cut just past the limit, so that using it fails."""
        try:
            with path.open(encoding="utf-8-sig") as file:
                return file.read(limits.TEMPLATE_LENGTH + 1)
        except (OSError, ValueError) as error:
            return self._leave_out(f"{printable(path.name)} cannot be read as UTF-8 ({printable(error)})")

    def _leave_out(self, cause: str) -> str:
        self._findings.warnings.append(f"{cause}, so the base model's is used")
        return ""
