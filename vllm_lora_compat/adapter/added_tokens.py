"""The tokens that the tokenizer saved beside an adapter adds to its vocabulary."""

import json
import re
from pathlib import Path

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.refusal import Findings


def read_added_tokens(folder: Path, findings: Findings) -> dict[str, int]:
    for name, read in (("tokenizer.json", _from_tokenizer), ("added_tokens.json", json.loads)):
        if not (folder / name).is_file():
            continue
        try:
            with (folder / name).open(encoding="utf-8-sig") as file:
                tokens = read(file.read(limits.TOKENIZER_BYTES))
            return {str(token): int(index) for token, index in tokens.items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            findings.warnings.append(f"{name} cannot be read, so its tokens were not checked")
    return {}


def _from_tokenizer(text: str) -> dict[str, int]:
    # The list comes before a vocabulary of many megabytes, which is slow to parse.
    found = re.search(r'"added_tokens"\s*:\s*', text)
    entries = json.JSONDecoder().raw_decode(text, found.end())[0] if found else []
    return {entry["content"]: entry["id"] for entry in entries}
