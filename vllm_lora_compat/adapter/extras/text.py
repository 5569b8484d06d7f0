"""How a folder turns a conversation into text, and where its answers end."""

import os
from itertools import islice
from pathlib import Path

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.extras.documents import COPY_AGAIN, Documents, is_present, value_of
from vllm_lora_compat.adapter.readers import JsonObject
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

DEFAULT_TEMPLATE, TOOL_TEMPLATE = "default", "tool_use"  # the names that transformers chooses between
TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)
_MORE_TEMPLATES = "additional_chat_templates"
_MOST_TEMPLATES = 8
_SAVE_AGAIN = f"Save the template that it was trained with as {TEMPLATE_FILE}."


class SavedTemplate(str):
    file = TEMPLATE_FILE
    fault: AdapterRefused | None = None  # then it has no text


def _template(file: str, source: object) -> SavedTemplate:
    """Text without Jinja cannot show a message: it is blank, or stands in for the file in some other way."""
    if not isinstance(source, str) or not ("{{" in source or "{%" in source):
        cause = f"the chat template in {file} is blank, or is not Jinja"
        return _faulty(file, AdapterRefused(Code.BAD_FILE, cause, _SAVE_AGAIN))
    template = SavedTemplate(source)
    template.file = file
    return template


def _faulty(file: str, fault: AdapterRefused) -> SavedTemplate:
    template = SavedTemplate()
    template.file, template.fault = file, fault
    return template


def _read_template(path: Path) -> SavedTemplate:
    """One that is too long is cut just past the limit, so that using it fails."""
    name = printable(path.name)
    try:
        is_present(path)
        with path.open(encoding="utf-8-sig") as file:
            return _template(name, file.read(limits.TEMPLATE_LENGTH + 1))
    except AdapterRefused as refusal:
        return _faulty(name, refusal.copy())
    except (OSError, ValueError) as error:
        cause = f"{name} cannot be read as UTF-8 ({printable(error)})"
        return _faulty(name, AdapterRefused(Code.BAD_FILE, cause, "Save it again as UTF-8."))


def read_templates(documents: Documents) -> dict[str, SavedTemplate]:
    """As in transformers, files of their own replace those in a config. A damaged one carries its fault."""
    folder = documents.folder
    others = islice(folder.glob(f"{_MORE_TEMPLATES}/*.jinja"), _MOST_TEMPLATES)
    paths = {path.stem: path for path in (*others, folder / _MORE_TEMPLATES / f"{TOOL_TEMPLATE}.jinja")}
    paths[DEFAULT_TEMPLATE] = folder / TEMPLATE_FILE
    if found := {name: _read_template(path) for name, path in paths.items() if os.path.lexists(path)}:
        return found
    for file in ("chat_template.json", TOKENIZER_CONFIG, "processor_config.json"):
        try:
            saved = documents.fields(file).get("chat_template")
        except AdapterRefused as refusal:
            return {DEFAULT_TEMPLATE: _faulty(file, refusal.copy())}
        if isinstance(saved, list) and all(isinstance(each, dict) for each in saved):
            saved = {str(each.get("name")): each.get("template") for each in saved}
        if saved is not None:
            named = saved if saved and isinstance(saved, dict) else {DEFAULT_TEMPLATE: saved}
            names = sorted(named, key=lambda name: name not in (DEFAULT_TEMPLATE, TOOL_TEMPLATE))
            return {name: _template(file, named[name]) for name in names[:_MOST_TEMPLATES]}
    return {}


def template_for(templates: dict[str, SavedTemplate], has_tools: bool) -> SavedTemplate:
    """The one that transformers would take, of at least one."""
    name = TOOL_TEMPLATE if has_tools and TOOL_TEMPLATE in templates else DEFAULT_TEMPLATE
    if name in templates:
        return templates[name]
    file = next(iter(templates.values())).file
    cause = f"it has a named chat template in {file}, but no default one"
    return _faulty(file, AdapterRefused(Code.SIDE_FILE, cause, _SAVE_AGAIN))


def read_special_token(documents: Documents, name: str) -> str:
    token = ""
    for file in ("special_tokens_map.json", TOKENIZER_CONFIG):
        fields = documents.fields(file)
        token = value_of(fields, name, str) or value_of(value_of(fields, name, dict), "content", str) or token
    return token


def read_end_ids(documents: Documents) -> tuple[int, ...]:
    saved = documents.fields(GENERATION_CONFIG).get("eos_token_id")
    listed = [] if saved is None else saved if isinstance(saved, list) else [saved]
    ids = [_as_id(each) for each in listed]
    if None in ids:
        cause = f"eos_token_id in {GENERATION_CONFIG} is {printable(repr(saved))}, which is not a token's id"
        documents.refuse(AdapterRefused(Code.BAD_CONFIG, cause, COPY_AGAIN))
    return tuple(each for each in ids if each is not None)


def _as_id(value: object) -> int | None:
    """77.0 and "77" have one meaning."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return int(number) if (number := float(value)).is_integer() else None
    except (ValueError, OverflowError):
        return None


def swift_args(documents: Documents) -> JsonObject:
    """Other trainers also write an args.json."""
    found = documents.read("args.json")
    return found if isinstance(found, dict) and "swift_version" in found else {}
