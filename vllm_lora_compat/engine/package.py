"""Reaches into the installed engine, whose modules move between releases."""

import contextlib
import importlib
import logging
from collections.abc import Callable
from typing import Any

from vllm_lora_compat.engine import aphrodite

NAME = "vllm"
# Only vLLM's own logger has a handler.
logger = logging.getLogger(f"{NAME}.lora_compat")

Function = Callable[..., Any]


def use_aphrodite() -> None:
    global NAME
    if NAME != aphrodite.NAME:
        NAME = aphrodite.NAME
        logger.addHandler(aphrodite.Forward())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def title() -> str:
    return "Aphrodite" if NAME == aphrodite.NAME else "vLLM"


def config_of(owner: Any) -> Any:
    """The engine's whole config, or None on releases that pass its parts around."""
    return getattr(owner, f"{NAME}_config", None)


def locate(place: str) -> tuple[Any, str]:
    """The owner of `module:Class.attribute`, and the attribute's name. A leading dot is the engine."""
    *earlier, last = aphrodite.spellings(place) if NAME == aphrodite.NAME and place[0] == "." else [place]
    for spelling in earlier:
        with contextlib.suppress(ImportError, AttributeError):
            return _locate(spelling)
    return _locate(last)


def _locate(place: str) -> tuple[Any, str]:
    module, _, path = place.partition(":")
    owner: Any = importlib.import_module(module, NAME)
    *parents, attribute = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    return owner, attribute


def find(*places: str) -> Any:
    """Whatever is at the first of these places that this release has, or None."""
    for place in places:
        try:
            return getattr(*locate(place))
        except (ImportError, AttributeError):
            continue
    return None


def version() -> str:
    return str(importlib.import_module(NAME).__version__)


def vllm_version() -> str:
    """The number that patches are chosen by. Aphrodite's own numbers must not pass for vLLM's."""
    if NAME == aphrodite.NAME:
        return aphrodite.CLOSEST.get(version(), f"{title()} {version()}")
    return version()


def inherits(instance: object, *class_names: str) -> bool:
    """By name, since the classes move and other platforms substitute their own subclasses."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)
