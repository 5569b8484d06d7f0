"""All in a folder, beside the weights, that changes what its trainer's library answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_lora_compat.adapter.extras import pooling, text
from vllm_lora_compat.adapter.extras.documents import Documents, value_of
from vllm_lora_compat.adapter.extras.pooling import SavedPooling
from vllm_lora_compat.refusal import Findings

# What a download needs, beside the weights.
FILE_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", *pooling.FILE_PATTERNS)
NEVER_APPLIED = ("audio settings", "video settings")  # of what `differences` gives
_IMAGE_SETTINGS = ("size", "min_pixels", "max_pixels", "patch_size", "crop_size", "image_mean", "image_std")


@dataclass
class Extras:
    templates: dict[str, str] = field(default_factory=dict)  # by name, as transformers has them
    end_token: str = ""
    end_ids: tuple[int, ...] = ()
    swift: text.Swift = field(default_factory=text.Swift)
    processors: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the processor's attribute
    pooling: SavedPooling = field(default_factory=SavedPooling)


def read_extras(folder: Path, findings: Findings) -> Extras:
    """A file that cannot be read is left out with a warning."""
    documents = Documents(folder, findings)
    return Extras(
        text.read_templates(documents),
        text.read_end_token(documents),
        text.read_end_ids(documents),
        text.read_swift(documents),
        _read_processors(documents),
        pooling.read(documents),
    )


def _read_processors(documents: Documents) -> dict[str, dict[str, Any]]:
    """transformers 5 nests them in one file."""
    nested, apart = documents.fields("processor_config.json"), documents.fields("preprocessor_config.json")
    is_audio = "sampling_rate" in apart
    earlier = {
        "image_processor": {} if is_audio else apart,
        "feature_extractor": apart if is_audio else {},
        "video_processor": documents.fields("video_preprocessor_config.json"),
    }
    return {name: own for name in earlier if (own := value_of(nested, name, dict) or earlier[name])}


def differences(own: Extras, base: Extras) -> Iterator[tuple[str, str]]:
    """What an adapter has that its base model lacks, each with the way to supply it by hand."""
    if own.templates and _stripped(own.templates) != _stripped(base.templates):
        yield "chat template", "Pass the adapter's with --chat-template."
    if (own.end_token and own.end_token != base.end_token) or not set(own.end_ids) <= set(base.end_ids):
        yield "end token", "Send its id in stop_token_ids."
    for name, settings in own.processors.items():
        theirs = base.processors.get(name, {})
        keys = _IMAGE_SETTINGS if name != "feature_extractor" else settings
        if any(settings[key] != theirs[key] for key in keys if key in settings and key in theirs):
            what = "audio" if name == "feature_extractor" else name.partition("_")[0]
            yield f"{what} settings", "Pass the adapter's with --mm-processor-kwargs."
    yield from pooling.differences(own.pooling, base.pooling)
    if own.swift.tokens or own.swift.system:
        yield "ms-swift tokens or system prompt", "Merge the adapter with `swift export` and serve that."


def _stripped(templates: dict[str, str]) -> dict[str, str]:
    return {name: template.strip() for name, template in templates.items()}


def not_applied(what: str, remedy: str) -> str:
    return f"The {what} saved with the adapter is not the base model's, which vLLM uses. {remedy}"
