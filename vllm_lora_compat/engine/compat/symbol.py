"""What a row of the symbol table is, and how it is looked up in the installed engine."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from packaging.version import Version

from vllm_lora_compat.engine.compat import package
from vllm_lora_compat.engine.compat.releases import Range


@dataclass(frozen=True)
class Home:
    place: str  # `module:name` or `module:Class.member`; a leading dot is the engine
    releases: Range

    def locate(self) -> tuple[object, str] | None:
        """The module or class that would hold it, and its name there."""
        try:
            return package.locate(self.place)
        except (ImportError, AttributeError):
            return None

    def exists(self) -> bool:
        return (found := self.locate()) is not None and _has(*found)

    def is_current(self) -> bool:
        """It exists, and not only as a deprecated name for what has moved."""
        if not self.exists():  # which also gets the warnings of the import itself out of the way
            return False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.exists()
        return not any(issubclass(each.category, DeprecationWarning) for each in caught)

    def cannot_be_imported(self) -> bool:
        """Its module is there but needs what this installation lacks, so the engine cannot use it either."""
        try:
            package.locate(self.place)
        except ModuleNotFoundError as error:
            return (error.name or "").partition(".")[0] != package.NAME
        except ImportError:
            return True
        except AttributeError:
            pass
        return False


@dataclass(frozen=True, eq=False)
class Symbol:
    """Something of the engine's that the plugin wraps, calls, reads or recognises."""

    homes: tuple[Home, ...]  # the first that exists is used
    needed_by: tuple[str, ...] = ()  # patches; none for a class that is listed only for its members
    # The plugin works without it, and says so: the feature may have gone, or only its name.
    is_optional: bool = False

    def member(self, name: str, needed_by: str, since: str = "", until: str = "") -> Symbol:
        """A method, field or instance attribute of this class, in each of the class's homes."""
        spans = ((home.place, home.releases.within(since, until)) for home in self.homes)
        homes = tuple(Home(f"{place}.{name}", releases) for place, releases in spans if releases)
        return Symbol(homes, tuple(needed_by.split()))

    def optional(self) -> Symbol:
        return replace(self, is_optional=True)

    def __or__(self, other: Symbol) -> Symbol:
        """The same thing under another name."""
        return replace(self, homes=self.homes + other.homes)

    def place_in(self, release: Version) -> str:
        """ "" if that release does not have it."""
        return next((home.place for home in self.homes if release in home.releases), "")

    def exists(self) -> bool:
        return any(home.exists() for home in self.homes)

    def locate(self) -> tuple[object, str]:
        """The module or class that holds it, and its name there."""
        return next(found for home in self.homes if (found := home.locate()) and hasattr(*found))

    def get(self) -> Any:
        """The function, class or value itself, or None if this release has none."""
        for home in self.homes:
            if (found := home.locate()) and hasattr(*found):
                return getattr(*found)
        return None

    def of(self, instance: object, default: object = None) -> Any:
        """This member of an instance, under whichever of its names the instance has."""
        name = self.name_on(instance)
        return getattr(instance, name) if name else default

    def name_on(self, instance: object) -> str:
        return next((name for name in _names(self, package.NAME) if hasattr(instance, name)), "")

    def is_class_of(self, instance: object) -> bool:
        """By name, since other platforms substitute classes of their own."""
        names = _names(self, package.NAME)
        return any(cls.__name__ in names for cls in type(instance).__mro__)


def at(place: str, since: str = "", until: str = "", needed_by: str = "") -> Symbol:
    releases = Range().within(since, until)
    assert releases is not None
    return Symbol((Home(place, releases),), tuple(needed_by.split()))


def rows_of(names: Mapping[str, object]) -> dict[str, Symbol]:
    """The public symbols among a module's names."""
    return {name: row for name, row in names.items() if isinstance(row, Symbol) and name[0] != "_"}


@functools.cache
def _names(symbol: Symbol, _engine: str) -> tuple[str, ...]:
    places = (spelling for home in symbol.homes for spelling in package.spellings(home.place))
    return tuple(dict.fromkeys(place.replace(":", ".").rpartition(".")[2] for place in places))


def _has(owner: object, name: str) -> bool:
    if hasattr(owner, name):
        return not hasattr(object, name) or getattr(owner, name) is not getattr(object, name)
    # A field without a default, or an attribute that only instances have.
    classes = owner.__mro__ if isinstance(owner, type) else ()
    return any(name in inspect.get_annotations(cls) or _is_assigned(cls, name) for cls in classes)


def _is_assigned(cls: type, name: str) -> bool:
    candidates = (code for code in code_of(cls) if name in code.co_names)
    steps = (step for code in candidates for step in dis.get_instructions(code))
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


def code_of(cls: type) -> Iterator[CodeType]:
    for method in filter(inspect.isfunction, list(vars(cls).values())):
        with contextlib.suppress(AttributeError):
            yield inspect.unwrap(method).__code__
