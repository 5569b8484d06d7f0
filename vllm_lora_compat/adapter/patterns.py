"""`rank_pattern` and `alpha_pattern`: PEFT's matching, in bounded time."""

import math
import re
import time
from collections.abc import Mapping

import regex  # type: ignore[import-untyped]

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

MAX_EXPRESSIONS = 512
MAX_EXPRESSION_TEXT = 8192
MAX_REPEATS = 1024  # counted repeats are unrolled when they are compiled
SECONDS, SECONDS_PER_MODULE = 0.25, 50e-6
_PLAIN = re.compile(r"(\^?)((?:[\w.]|\\\.)+)\$?")
_ANY = "\0"
_REMEDY = "Write the keys as plain module names."


class ModulePatterns:
    """The value of the first key that matches the end of a module's name, in whole parts.

    Most keys are names, and a large model may have one for each of thousands of modules. Those are
    looked up. Only the rest are run as regular expressions.
    """

    def __init__(self, field: str, values: Mapping[str, float]) -> None:
        """Raises `re.error` for a key that PEFT could not compile either."""
        self._field, self._values = field, dict(values)
        self._names: dict[tuple[bool, str], tuple[int, float]] = {}
        self._wildcards: dict[int, set[tuple[int, ...]]] = {}  # by a name's length: where its dots are
        self._expressions: list[tuple[int, regex.Pattern, float]] = []
        self._found: dict[str, float | None] = {}
        self._seconds_left = SECONDS
        self._text_length = 0
        for order, (key, value) in enumerate(values.items()):
            limits.check(f"the length of a key of {field}", len(key), limits.KEY_LENGTH)
            if plain := _PLAIN.fullmatch(key):
                self._add_name(bool(plain[1]), plain[2], (order, value))
            else:
                self._expressions.append((order, self._compile(key), value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModulePatterns) and [*self._values.items()] == [*other._values.items()]

    def get(self, module: str, default: float) -> float:
        if self._values and module not in self._found:
            started = time.thread_time()
            self._seconds_left += SECONDS_PER_MODULE
            self._found[module] = self._search(module, started)
            self._seconds_left -= time.thread_time() - started
        found = self._found.get(module)
        return default if found is None else found

    def _add_name(self, is_anchored: bool, key: str, entry: tuple[int, float]) -> None:
        name = key.replace(".", _ANY).replace(f"\\{_ANY}", ".")  # an unescaped dot is any character
        self._names.setdefault((is_anchored, name), entry)
        dots = tuple(found.start() for found in re.finditer(_ANY, name))
        self._wildcards.setdefault(len(name), set()).add(dots)

    def _compile(self, key: str) -> regex.Pattern:
        self._text_length += len(key)
        limits.check(
            f"the number of expressions in {self._field}", len(self._expressions) + 1, MAX_EXPRESSIONS
        )
        limits.check(
            f"the length of the expressions in {self._field}", self._text_length, MAX_EXPRESSION_TEXT
        )
        repeats = math.prod(max(int(count), 1) for count in re.findall(r"\{(\d{1,9})", key))
        limits.check(f"the number of repeats in a key of {self._field}", min(repeats, 2**62), MAX_REPEATS)
        try:
            re.compile(expression := rf"(.*\.)?({key})$")
            return regex.compile(expression)  # unlike re, it can be given a time limit
        except (regex.error, RecursionError, OverflowError) as error:
            raise re.error(str(error)) from None

    def _search(self, module: str, started: float) -> float | None:
        first, value = min(self._named(module, started), default=(math.inf, None))
        for order, expression, own in self._expressions:
            if order > first:
                break
            try:
                if expression.match(module, timeout=self._time_left(started)):
                    return own
            except TimeoutError:
                raise self._too_slow(f"the key {printable(expression.pattern[8:-2])}") from None
        return value

    def _named(self, module: str, started: float) -> list[tuple[int, float]]:
        found = []
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", module))):
            for dots in self._wildcards.get(len(module) - start, ()):
                self._time_left(started)
                letters = list(module[start:])
                for index in dots:
                    letters[index] = _ANY
                name = "".join(letters)
                found += [self._names.get((False, name)), None if start else self._names.get((True, name))]
        return [entry for entry in found if entry]

    def _time_left(self, started: float) -> float:
        left = self._seconds_left - (time.thread_time() - started)
        if left <= 0:
            raise self._too_slow("the keys")
        return min(left, SECONDS)

    def _too_slow(self, what: str) -> AdapterRefused:
        self._seconds_left = -math.inf  # so that the other modules fail at once
        return AdapterRefused(Code.TOO_LARGE, f"matching {what} of {self._field} takes too long", _REMEDY)
