"""A folder's tokenizer as its files describe it, and how that differs from another folder's."""

import hashlib
import json
from pathlib import Path

from vllm_lora_compat.adapter import digests, limits
from vllm_lora_compat.adapter.extras import text, tokenizer_limits
from vllm_lora_compat.adapter.extras.documents import Documents, is_present, value_of
from vllm_lora_compat.adapter.readers import JsonObject
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

FAST = "tokenizer.json"
SAVE_AGAIN = "Save the tokenizer into its folder again."
_VOCABULARIES = (*text.VOCABULARY_FILES, "merges.txt")
_LISTS = ("added_tokens.json", "special_tokens_map.json")
_NOT_OF_THE_TOKENIZER = ("chat_template", "name_or_path", "is_local", "local_files_only")
_SETTINGS = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "split_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MODEL_SETTINGS = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")


def files_in(documents: Documents) -> list[Path]:
    """Those that transformers would build it from. Raises a refusal for one that cannot be such a file."""
    fast = documents.folder / FAST
    paths = [fast] if is_present(fast) else [documents.folder / name for name in _VOCABULARIES]
    paths = [path for path in paths if is_present(path)]
    for path in paths:
        limits.check(f"the size of {path.name} in bytes", path.stat().st_size, limits.TOKENIZER_BYTES)
    return paths


def digest(documents: Documents) -> str:
    """Equal for folders with the same tokenizer, and "" for one without. Raises a refusal."""
    # Some classes read their sentencepiece model even beside a tokenizer.json.
    paths = [*files_in(documents), *filter(Path.is_file, documents.folder.glob("*.model"))]
    if not all(isinstance(index, int) for index in documents.fields(_LISTS[0]).values()):
        raise AdapterRefused(Code.BAD_FILE, f"{_LISTS[0]} does not give each token an id", SAVE_AGAIN)
    config = documents.fields(text.TOKENIZER_CONFIG)
    config = {name: value for name, value in config.items() if name not in _NOT_OF_THE_TOKENIZER}
    parts = [sorted({(path.name, _digest(path)) for path in paths}), config, *map(documents.fields, _LISTS)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest() if any(parts) else ""


def _digest(path: Path) -> str:
    limits.check(f"the size of {printable(path.name)} in bytes", path.stat().st_size, limits.TOKENIZER_BYTES)
    return digests.of_extra(path)


def read_fast(documents: Documents) -> JsonObject:
    """The contents of tokenizer.json, and {} without one. Raises a refusal."""
    if documents.folder / FAST not in files_in(documents):
        return {}
    try:
        found = json.loads((documents.folder / FAST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = f"{FAST} cannot be read as JSON ({printable(error)})"
        raise AdapterRefused(Code.BAD_FILE, cause, SAVE_AGAIN) from None
    tokenizer_limits.check_form(found)
    return dict(found)


def token_flags(documents: Documents) -> dict[str, dict[str, bool]]:
    """How each added token is matched, and whether answers leave it out."""
    in_config = value_of(documents.fields(text.TOKENIZER_CONFIG), "added_tokens_decoder", dict).values()
    entries = (
        each
        for each in (*in_config, *(read_fast(documents).get("added_tokens") or ()))
        if isinstance(each, dict)
    )
    return {str(each.get("content")): {name: bool(each.get(name)) for name in _FLAGS} for each in entries}


def other_vocabulary(own: Documents, base: Documents, served: JsonObject) -> str:
    """The file that gives `own` other tokens than its base, added ones aside, or "". `served` may be {}."""
    for path in files_in(own):
        if (theirs := base.folder / path.name).is_file() and _digest(path) == _digest(theirs):
            continue
        if path.name == FAST:
            ours, known = read_fast(own), filter(None, (served, read_fast(base)))
            if any(_has_model_of(ours, each) for each in known):
                continue
        elif (
            path.name == "vocab.json" and theirs.is_file() and own.read(path.name) == base.read(path.name)
        ) or (path.name == "merges.txt" and theirs.is_file() and _merges_in(path) == _merges_in(theirs)):
            continue
        return path.name
    return ""


def other_steps(own: Documents, base: Documents, served: JsonObject) -> str:
    """The file that may make `own` split or join text otherwise than its base does, or ""."""
    ours, theirs = own.fields(text.TOKENIZER_CONFIG), base.fields(text.TOKENIZER_CONFIG)
    if any(bool(ours[name]) != bool(theirs[name]) for name in _SETTINGS if name in ours and name in theirs):
        return text.TOKENIZER_CONFIG
    if not (fast := read_fast(own)) or any(
        _steps(fast) == _steps(each) for each in (served, read_fast(base))
    ):
        return ""
    return FAST


def _has_model_of(own: JsonObject, other: JsonObject) -> bool:
    added = {entry["id"] for each in (own, other) for entry in each.get("added_tokens") or ()}
    return _model(own["model"], added) == _model(other["model"], added)


def _model(model: JsonObject, added: set[int]) -> object:
    """Releases of the tokenizers library spell merges and empty settings in different ways."""
    vocabulary = model["vocab"]
    entries = (
        vocabulary.items() if isinstance(vocabulary, dict) else ((e[0], i) for i, e in enumerate(vocabulary))
    )
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.get("merges") or ()]
    settings = [model.get(name) or None for name in _MODEL_SETTINGS]
    return {token: index for token, index in entries if index not in added}, merges, settings


def _merges_in(path: Path) -> list[bytes]:
    return [line for line in path.read_bytes().splitlines() if not line.startswith(b"#version")]


def _steps(tokenizer: JsonObject) -> list[object]:
    """Without what only moves the offsets of tokens."""
    found: list[object] = []
    for part in (*tokenizer_limits.ENCODING, *tokenizer_limits.DECODING):
        for step in tokenizer_limits.steps_of(tokenizer.get(part)):
            kind = step.get("type")
            if kind == "ByteLevel" and part != "pre_tokenizer":
                found += [(part, kind)] * (part != "post_processor")
            elif kind != "TemplateProcessing" or len(step.get("single") or ()) != 1:
                found.append((part, {name: value for name, value in step.items() if name != "trim_offsets"}))
    return found
