"""The plugin's environment variables."""

import os

PREFIX = "VLLM_LORA_COMPAT_"
NAMES = tuple(PREFIX + name for name in ("RESERVE", "MODE", "REQUIRE", "DISABLE", "HOST_GIB"))
RESERVE, MODE, REQUIRE, DISABLE, HOST_GIB = NAMES
MODES = ("exact", "partial", "audit")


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


def is_audit() -> bool:
    return text(MODE).lower() == "audit"


def host_bytes() -> int | None:
    if not text(HOST_GIB):
        return None
    try:
        if (size := int(float(text(HOST_GIB)) * 2**30)) > 0:
            return size
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{HOST_GIB} is {text(HOST_GIB)!r}; it must be a number above zero.")


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_on(name: str) -> bool:
    return text(name).lower() in ("1", "true")


def _items(name: str) -> list[str]:
    return [item.strip() for item in text(name).split(",") if item.strip()]
