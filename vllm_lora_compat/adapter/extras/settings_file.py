"""One JSON file of settings, in which nothing is passed over: what cannot be used is refused by name."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from vllm_lora_compat.adapter import readers
from vllm_lora_compat.adapter.readers import JsonObject
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

_Value = TypeVar("_Value")
_COPY_AGAIN = "Copy the whole folder again, with the folders inside it and the files that its links point to."
_KINDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


def is_there(folder: Path, name: str) -> bool:
    """Raises a refusal for a link to nothing, and for anything else that is not a file."""
    if (folder / name).is_file():
        return True
    for part in (Path(name).parent, Path(name)):
        if (folder / part).is_symlink() and not (folder / part).exists():
            raise AdapterRefused(Code.BAD_FILE, f"{printable(part)} is a link to nothing", _COPY_AGAIN)
    if os.path.lexists(folder / name):
        raise AdapterRefused(Code.BAD_FILE, f"{printable(name)} is not a file", _COPY_AGAIN)
    return False


def missing(name: str) -> AdapterRefused:
    return AdapterRefused(Code.NOT_FOUND, f"{printable(name)} is missing", _COPY_AGAIN)


def inside(name: str, refusal: AdapterRefused) -> AdapterRefused:
    """The readers name a file without its folder, and every module has a config.json."""
    parent = str(Path(name).parent)
    cause = refusal.cause if parent == "." else f"in {printable(parent)}, {refusal.cause}"
    return AdapterRefused(refusal.code, cause, refusal.remedy)


def malformed(name: str, cause: str) -> AdapterRefused:
    return AdapterRefused(
        Code.BAD_CONFIG, f"{printable(name)} {cause}", "Correct the file, or copy it again."
    )


def unserved(name: str, cause: str) -> AdapterRefused:
    remedy = "Merge the adapter, and serve that with sentence-transformers."
    return AdapterRefused(Code.SIDE_FILE, f"{printable(name)} {cause}", remedy)


@dataclass(frozen=True)
class SettingsFile:
    name: str
    fields: JsonObject = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, name: str, is_needed: bool = False) -> "SettingsFile":
        if not is_there(folder, name):
            if is_needed:
                raise missing(name)
            return cls(name)
        try:
            fields = readers.read_json(folder / name)
        except AdapterRefused as refusal:
            raise inside(name, refusal) from None
        if not isinstance(fields, dict):
            raise malformed(name, "is not a JSON object")
        return cls(name, fields)

    def get(self, key: str, default: _Value) -> _Value:
        """A value of the default's type. null counts as not given."""
        if (value := self.fields.get(key)) is None:
            return default
        if not isinstance(value, type(default)):
            raise self.wrong(key, _KINDS[type(default)])
        return value

    def part(self, key: str) -> "SettingsFile":
        return SettingsFile(self.name, self.get(key, {}))

    def count(self, key: str) -> int:
        """0 if it is not given. Some trainers write whole numbers as 128.0."""
        if (value := self.fields.get(key)) is None:
            return 0
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        if not is_whole or value < 1:
            raise self.wrong(key, "a whole number above 0")
        return int(value)

    def wrong(self, key: str, expected: str) -> AdapterRefused:
        return malformed(
            self.name, f"has {printable(key)} {printable(repr(self.fields[key]))}, not {expected}"
        )
