"""The registry's records: one for each version, with its state."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from vllm_lora_compat.engine.messages import AdapterInfo


class State(Enum):
    CURRENT = auto()  # its id stands for it
    HELD = auto()  # replaced or unloaded, but a front end may yet send requests for it
    RETIRED = auto()  # it is forgotten once no unfinished request needs it


@dataclass(frozen=True)
class Source:
    """What a caller names as its adapter."""

    lora_id: int
    name: str
    path: str
    request: object = None  # for the workers, since it may hold the tensors
    is_reload: bool = False
    digest: str = ""  # of the version that a front end has already resolved it to
    extras: str | None = None  # their digest, where the front end has just read them
    parts: tuple[tuple[Source, float], ...] = ()  # of a mix, with their weights


@dataclass(eq=False)
class Version:
    lora_id: int
    # vLLM holds one set of weights for an id. So this is another id while an earlier version is needed.
    engine_id: int
    name: str
    path: str
    info: AdapterInfo
    salt: str = ""  # for vLLM's caches
    parts: tuple[Version, ...] = ()
    state: State = State.RETIRED
    is_updated: bool = False  # a trainer has given it new weights, which its requests follow
    admitted: float = float("-inf")  # when a front end last said that a request is on its way
    earlier_paths: set[int] = field(default_factory=set)  # hashes, as a trainer adds a path at every step
    earlier_digests: set[int] = field(default_factory=set)  # hashes, of those whose prompts it takes


class Versions:
    """No lookup takes longer as more adapters are loaded."""

    def __init__(self) -> None:
        self.by_engine_id: dict[int, Version] = {}
        self._by_id: dict[int, list[Version]] = {}
        self._short_lived: dict[Version, None] = {}  # mixes and retired ones, least recently asked for first

    def of(self, lora_id: int) -> list[Version]:
        return list(self._by_id.get(lora_id, ()))

    def current(self, lora_id: int) -> Version | None:
        return next((each for each in self.of(lora_id) if each.state is State.CURRENT), None)

    def with_digest(self, lora_id: int, digest: str) -> Version | None:
        return next((each for each in self.of(lora_id) if each.info.digest == digest), None)

    def mixes(self) -> list[Version]:
        return [each for each in self._short_lived if each.parts]

    def retired(self) -> list[Version]:
        return [each for each in self._short_lived if each.state is State.RETIRED]

    def add(self, version: Version) -> None:
        if earlier := self.by_engine_id.get(version.engine_id):
            self.forget([earlier])
        self.by_engine_id[version.engine_id] = version
        self._by_id.setdefault(version.lora_id, []).append(version)
        self._short_lived[version] = None

    def touch(self, version: Version) -> None:
        self._short_lived.pop(version, None)
        if version.parts or version.state is State.RETIRED:
            self._short_lived[version] = None

    def set_state(self, version: Version, state: State) -> None:
        version.state = state
        self.touch(version)
        if state is not State.CURRENT:
            self.retire_mixes_of(version)

    def retire_mixes_of(self, part: Version) -> None:
        for mix in self.mixes():
            if part in mix.parts:
                mix.state = State.RETIRED

    def forget(self, versions: Iterable[Version]) -> None:
        for version in versions:
            del self.by_engine_id[version.engine_id]
            self._short_lived.pop(version, None)
            self._by_id[version.lora_id].remove(version)
            if not self._by_id[version.lora_id]:
                del self._by_id[version.lora_id]
