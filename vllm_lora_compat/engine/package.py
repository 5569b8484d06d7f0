"""Reaches into the installed engine, whose modules move between releases."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

NAME = "vllm"
# Only vLLM's own logger has a handler.
logger = logging.getLogger(f"{NAME}.lora_compat")

Function = Callable[..., Any]


def locate(place: str) -> tuple[Any, str]:
    """The owner of `module:Class.attribute`, and the attribute's name. A leading dot is the engine."""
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


def inherits(instance: object, *class_names: str) -> bool:
    """By name, since the classes move and other platforms substitute their own subclasses."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)
