"""The plugin's environment variables."""

import os

PREFIX = "VLLM_LORA_COMPAT_"
RESERVE, MODE, REQUIRE, DISABLE = NAMES = tuple(PREFIX + n for n in ("RESERVE", "MODE", "REQUIRE", "DISABLE"))
MODES = ("exact", "partial")


def reserve() -> list[str]:
    return _items(RESERVE)


def disabled() -> list[str]:
    return _items(DISABLE)


def required() -> bool:
    return is_on(REQUIRE)


def mode() -> str:
    value = text(MODE).lower() or MODES[0]
    if value not in MODES:
        raise ValueError(f"{MODE} is {value!r}; it must be one of {', '.join(MODES)}.")
    return value


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_on(name: str) -> bool:
    return text(name).lower() in ("1", "true")


def _items(name: str) -> list[str]:
    return [item.strip() for item in text(name).split(",") if item.strip()]
