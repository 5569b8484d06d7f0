"""A Hub id that also names a subfolder or a revision: `owner/name/sub/folder@revision`."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_NAME = r"[\w-][\w.-]*"
_ID = re.compile(rf"({_NAME}(?:/[\w.-]+)?)((?:/{_NAME})*)/?(?:@({_NAME}(?:/{_NAME})*))?")


@dataclass(frozen=True)
class HubId:
    repository: str
    subfolder: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> "HubId | None":
        """None for a path that exists, and for what can only be a path."""
        found = len(name) < 1024 and _ID.fullmatch(name)
        if not found or Path(name).exists():
            return None
        return cls(found[1], found[2].lstrip("/"), found[3])

    def download(self, patterns: Sequence[str]) -> Path:
        """Of the folders inside it, only those that sentence-transformers numbers, like `1_Pooling`."""
        prefix = f"{self.subfolder}/" * bool(self.subfolder)
        snapshot = importlib.import_module("huggingface_hub").snapshot_download(
            self.repository,
            revision=self.revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            ignore_patterns=f"{prefix}[!0-9a]*/*",  # and `additional_chat_templates`
        )
        return Path(snapshot, self.subfolder)
