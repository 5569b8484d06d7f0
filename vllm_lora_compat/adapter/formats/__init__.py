"""The ways that an adapter's folder may be laid out, a file for each."""

from pathlib import Path

from vllm_lora_compat.adapter.formats import mistral_finetune, mlx_lm, peft_folder
from vllm_lora_compat.adapter.formats.format import Format

# The first that recognises a folder reads it.
FORMATS: list[Format] = [
    peft_folder.FORMAT,
    mlx_lm.FORMAT,
    mistral_finetune.FORMAT,
]


def format_of(folder: Path) -> Format:
    """PEFT's for a folder that none recognises, since its refusals say what is missing."""
    return next((each for each in FORMATS if each.recognises(folder)), peft_folder.FORMAT)


def file_names() -> list[str]:
    """Of every format, since a folder may be written again in another."""
    return list(dict.fromkeys(name for each in FORMATS for name in each.files))
