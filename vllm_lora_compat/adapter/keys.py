"""Splits a saved tensor's key into the module that it belongs to and the part that it plays."""

import re
from dataclasses import dataclass
from enum import Enum


class Role(Enum):
    A = "lora_A"
    B = "lora_B"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    B_BIAS = "lora_B.bias"
    MAGNITUDE = "lora_magnitude_vector"
    TOKEN_ROWS = "trainable_tokens_delta"
    WEIGHT = "weight"
    BIAS = "bias"
    TRAINING_STATE = "training state"


class Owner(Enum):
    """Whose weight a key holds. It matters where the embedding and the head share one."""

    UNMARKED = "unmarked"
    BASE = "base"
    COPY = "copy"
    UNDER_TOKENS = "under tokens"  # what trainable tokens wrap: the module's copy if it has one, or the base


@dataclass(frozen=True)
class Key:
    module: str
    role: Role
    owner: Owner = Owner.UNMARKED
    adapter_name: str = ""  # PEFT removes it on saving; a raw state dict keeps it


_NAME = r"(?:\.(?P<name>(?!weight$)[^.]+))?"
_SUFFIXES = [
    (re.compile(rf"\.{pattern}$"), role)
    for pattern, role in (
        (rf"lora_A{_NAME}\.weight", Role.A),
        (rf"lora_B{_NAME}\.weight", Role.B),
        (rf"lora_B{_NAME}\.bias", Role.B_BIAS),
        (rf"lora_embedding_A{_NAME}", Role.EMBEDDING_A),
        (rf"lora_embedding_B{_NAME}", Role.EMBEDDING_B),
        (rf"lora_magnitude_vector{_NAME}(?:\.weight)?", Role.MAGNITUDE),
        (rf"token_adapter\.trainable_tokens_delta{_NAME}", Role.TOKEN_ROWS),
        (r"lora_(?:velora_embed|monteclora_sampler)(?:\..*)?", Role.TRAINING_STATE),
    )
]
_WHOLE = re.compile(r"(?P<base>(?:\.token_adapter)?(?:\.base_layer)+)?\.(?P<role>weight|bias)$")
_COPY = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)")


def parse_key(key: str) -> Key | None:
    """None for a key that no LoRA trainer is known to write."""
    owner = Owner.UNMARKED
    if _COPY.search(key):
        key, owner = _COPY.sub("", key), Owner.COPY
    elif ".original_module." in key:
        key, owner = key.replace(".original_module.", "."), Owner.BASE
    for pattern, role in _SUFFIXES:
        if found := pattern.search(key):
            return Key(key[: found.start()], role, owner, found.groupdict().get("name") or "")
    found = _WHOLE.search(key)
    if not found or ".lora_" in key:
        return None
    if found["base"] == ".token_adapter.base_layer" and owner is not Owner.BASE:
        owner = Owner.UNDER_TOKENS
    elif found["base"] and owner is Owner.UNMARKED:
        owner = Owner.BASE
    return Key(key[: found.start()], Role(found["role"]), owner)
