"""How a folder turns a conversation into tokens, and where its answers end."""

import functools
import hashlib
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.extras.documents import Documents, value_of

DEFAULT_TEMPLATE = "default"
TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json")
_NOT_OF_THE_TOKENIZER = ("chat_template", "name_or_path", "is_local", "local_files_only")
_MOST_TEMPLATES = 8


@dataclass(frozen=True)
class Swift:
    tokens: tuple[str, ...] = ()
    template: str = ""  # the name of one of its own, which are code
    system: str = ""


def read_templates(documents: Documents) -> dict[str, str]:
    """As in transformers, files of their own replace those in a config."""
    folder = documents.folder
    others = sorted(islice(folder.glob("additional_chat_templates/*.jinja"), _MOST_TEMPLATES))
    paths = {path.stem: path for path in others} | {DEFAULT_TEMPLATE: folder / "chat_template.jinja"}
    saved: object = {name: documents.template(path) for name, path in paths.items() if path.is_file()}
    for name in ("chat_template.json", TOKENIZER_CONFIG):
        saved = saved or documents.fields(name).get("chat_template")
    if isinstance(saved, list):
        saved = {str(each.get("name")): each.get("template") for each in saved if isinstance(each, dict)}
    named = saved if isinstance(saved, dict) else {DEFAULT_TEMPLATE: saved}
    found = ((name, text) for name, text in named.items() if text and isinstance(text, str))
    return dict(islice(found, _MOST_TEMPLATES + 1))


def read_end_token(documents: Documents) -> str:
    for name in (TOKENIZER_CONFIG, "special_tokens_map.json"):
        fields = documents.fields(name)
        token = value_of(fields, "eos_token", str) or value_of(
            value_of(fields, "eos_token", dict), "content", str
        )
        if token:
            return token
    return ""


def read_end_ids(documents: Documents) -> tuple[int, ...]:
    saved = documents.fields("generation_config.json").get("eos_token_id")
    return tuple(each for each in (saved if isinstance(saved, list) else [saved]) if type(each) is int)


def swift_args(documents: Documents) -> dict[str, Any]:
    """Other trainers also write an args.json."""
    fields = documents.fields("args.json")
    return fields if "swift_version" in fields else {}


def read_swift(documents: Documents) -> Swift:
    fields = swift_args(documents)
    tokens = tuple(each for each in value_of(fields, "new_special_tokens", list) if isinstance(each, str))
    return Swift(tokens, value_of(fields, "template", str), value_of(fields, "system", str))


def tokenizer_digest(documents: Documents) -> str:
    """Equal for folders with the same tokenizer, and "" for one without. Raises a refusal past the limit."""
    paths = [path for name in _TOKENIZER_FILES if (path := documents.folder / name).is_file()]
    config = {k: v for k, v in documents.fields(TOKENIZER_CONFIG).items() if k not in _NOT_OF_THE_TOKENIZER}
    if not paths:
        return ""
    parts = []
    for path in paths:
        status = path.stat()
        limits.check(f"the size of {path.name} in bytes", status.st_size, limits.TOKENIZER_BYTES)
        parts.append((path.name, _digest(path, (status.st_ino, status.st_size, status.st_ctime_ns))))
    return hashlib.sha256(json.dumps([parts, config], sort_keys=True).encode()).hexdigest()


@functools.lru_cache(maxsize=64)
def _digest(path: Path, _version: object) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
