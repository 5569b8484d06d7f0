"""What a patch is, and how a set of them goes on and comes off."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_lora_compat.engine.package import locate
from vllm_lora_compat.engine.releases import Range

_MISSING = object()


@dataclass(frozen=True)
class Target:
    places: tuple[str, ...]  # the first that exists is used
    replace: Callable[[Any], Any]  # from the original to its replacement
    parameters: tuple[str, ...] = ()  # that the original must have
    adds: bool = False  # the attribute is new, and `replace` is given None
    if_present: bool = False  # only some releases have it, but where it is, it must be patched

    def probe(self) -> tuple[Any, str] | None:
        for owner, name in self._existing():
            if self.adds:
                return owner, name
            original = _function(inspect.getattr_static(owner, name))
            if set(self.parameters) <= inspect.signature(original).parameters.keys():
                return owner, name
        return None

    def applies(self) -> bool:
        return not self.if_present or any(self._existing())

    def _existing(self) -> Iterator[tuple[Any, str]]:
        for place in self.places:
            try:
                owner, name = locate(place)
            except (ImportError, AttributeError):
                continue
            if self.adds or hasattr(owner, name):
                yield owner, name


@dataclass(frozen=True)
class Patch:
    name: str
    targets: tuple[Target, ...]
    releases: Range
    why: str
    upstream: str  # where the engine's own code for this is, or its fix
    # Patches with the same duty do one job on different generations of the engine.
    duty: str = ""
    needs: tuple[str, ...] = ()  # duties without which this patch would be unsafe
    is_needed: Callable[[], bool] = lambda: True  # for a fault that its target alone does not show
    is_optional: bool = False  # its target may be missing from a release in its range

    def targets_here(self) -> list[Target]:
        return [target for target in self.targets if target.applies()] or list(self.targets)

    def missing(self) -> list[str]:
        return [target.places[0] for target in self.targets_here() if target.probe() is None]


class Applied:
    """Applies all of the patches or, if one fails, none."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._originals: list[tuple[Any, str, object]] = []
        try:
            for patch in patches:
                for target in patch.targets_here():
                    self._apply(target)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def _apply(self, target: Target) -> None:
        found = target.probe()
        if found is None:
            raise LookupError(f"{target.places[0]} is not in this engine")
        owner, name = found
        if target.adds:
            replacement = target.replace(None)
        else:
            stored = inspect.getattr_static(owner, name)
            replacement = functools.wraps(_function(stored))(target.replace(_function(stored)))
            if isinstance(stored, classmethod | property):
                replacement = type(stored)(replacement)
        original = vars(owner).get(name, _MISSING)
        setattr(owner, name, replacement)
        self._originals.append((owner, name, original))


def _function(stored: Any) -> Any:
    return stored.fget if isinstance(stored, property) else getattr(stored, "__func__", stored)
