"""The one owner of every adapter's state. It is plain Python, and reaches vLLM only through `Engine`.

docs/internals.md has the states. A version is ready while it is the current one of its id, and
unloading from then until its last request has finished.
"""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from vllm_lora_compat.adapter.digests import changed_since_loaded, changed_while_read
from vllm_lora_compat.engine.core import eviction, mixes
from vllm_lora_compat.engine.core.salts import Salts
from vllm_lora_compat.engine.messages import (
    AdapterInfo,
    LoadRequest,
    Prepared,
    Status,
    Stored,
    StoreReport,
    StoreUpdate,
)
from vllm_lora_compat.refusal import AdapterRefused

_ABANDONED_SECONDS = 600
_ARRIVAL_SECONDS = 1  # for a request that was admitted. It may go to another data-parallel engine.
_LARGEST_ID = 2**31 - 1


@dataclass(frozen=True)
class Source:
    """What a caller names as its adapter."""

    lora_id: int
    name: str
    path: str
    is_reload: bool = False
    extras: str | None = None  # their digest, where the front end has just read them
    request: object = None  # for the workers, since it may hold the tensors
    parts: mixes.Parts = ()


@dataclass(frozen=True)
class Version:
    lora_id: int
    # vLLM holds one set of weights for an id. So this is another id while an earlier version still runs.
    engine_id: int
    name: str
    path: str
    info: AdapterInfo
    salt: str  # for vLLM's caches, where other weights have gone by its name or id
    parts: mixes.Parts = ()


class Engine(Protocol):
    def prepare(self, request: object, path: str, load: LoadRequest) -> Sequence[Prepared]:
        """Each worker's answer."""

    def update(self, update: StoreUpdate) -> Sequence[StoreReport]:
        """Each worker's answer."""

    def reaches_all(self) -> bool:
        """False while only the first worker takes calls. The others then read a new id's files themselves."""

    def in_use(self) -> list[int]:
        """The engine ids of unfinished requests, once each and in the order of service."""

    def is_running(self, engine_id: int) -> bool:
        """One of its requests has begun, and no trainer has paused the engine to update it."""

    def move_waiting(self, engine_id: int, version: Version) -> None:
        """Gives this version to the requests that have not begun."""


@dataclass
class _Load:
    source: Source
    version: Version | None  # the one that is brought back, unless a new one is read
    stored_as: int
    load_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    asked: float = 0


class Registry:
    def __init__(self, engine: Engine, limits: eviction.Limits) -> None:
        self._engine, self._limits, self._salts = engine, limits, Salts()
        self._versions: dict[int, Version] = {}  # by engine id, the least recently asked for first
        self._current: dict[int, int] = {}  # engine ids, by the callers' ids
        self._unloaded: set[int] = set()  # callers' ids, which a request that is on its way may still name
        self._earlier_paths: dict[int, set[int]] = {}  # hashes, as a trainer adds a path at every step
        self._loads: dict[str, _Load] = {}
        self._stored: dict[int, Stored] = {}  # what every worker has
        self._missing: set[int] = set()  # versions that some worker lacks
        self._awaited: set[int] = set()  # those of them that unfinished requests need
        self._admitted: dict[int, float] = {}  # mixes whose request is on its way: since when, by their ids
        self._spare_ids = itertools.count(_LARGEST_ID, -1)
        self._is_outdated = False

    def admit(self, source: Source, key: str, waits: bool = True) -> tuple[Version, bool] | None:
        """The version, and whether this call loaded it. None while it loads. Raises the refusal.

        Calls with one key ask after one load.
        """
        version = self._find(source)
        if version and self._in_memory(version.engine_id):
            self.cancel(key)
            found: tuple[Version, bool] | None = version, False
        else:
            found = self._load(source, key, version, waits)
        if found and source.parts:
            self._admitted[source.lora_id] = time.monotonic()
        return found

    def version_for(self, source: Source) -> Version:
        """For a request as it arrives. Its adapter may have been dropped since it was admitted."""
        version = self._find(source)
        self._admitted.pop(source.lora_id, None)
        if version and version.engine_id not in self._missing:
            return version
        loaded = self._load(source, uuid.uuid4().hex, version, waits=True)
        assert loaded is not None
        return loaded[0]

    def cancel(self, key: str) -> None:
        if load := self._loads.pop(key, None):
            self._update(StoreUpdate({load.load_id: 0}))

    def unload(self, lora_id: int) -> None:
        """Its memory is taken back at the next load."""
        self._unloaded |= {lora_id} & self._current.keys()

    def remove(self, lora_id: int) -> int | None:
        """Returns the id that vLLM should remove, or None if unfinished requests need its weights."""
        self._refresh()
        engine_id = self._current.get(lora_id, lora_id)
        for key, load in list(self._loads.items()):
            if load.source.lora_id == lora_id and not load.source.is_reload:  # it may have read older files
                self.cancel(key)
        if (version := self._versions.get(engine_id)) is None:
            self._retire(lora_id)  # it may have been read only as a part of a mix
            return engine_id
        if version.lora_id != lora_id:
            return None
        self._retire(lora_id)
        self._is_outdated = True
        if engine_id not in self._engine.in_use():
            return engine_id
        self._update(StoreUpdate(replaced=frozenset([engine_id])))
        return None

    def missing_soon(self) -> list[int]:
        """The engine ids that the next steps may need, and that a worker lacks."""
        self._refresh()
        in_use = self._engine.in_use() if self._awaited else []
        self._awaited &= set(in_use)
        return [engine_id for engine_id in in_use[: self._limits.soon] if engine_id in self._awaited]

    def read_again(self, engine_id: int, request: object) -> None:
        """For unfinished requests. Raises the refusal."""
        version = self._versions[engine_id]
        source = Source(version.lora_id, version.name, version.path, request=request, parts=version.parts)
        self._load(source, uuid.uuid4().hex, version, waits=True, is_bound=True)

    def workers_changed(self) -> None:
        """Something else has called them, and may have added, removed or dropped weights."""
        self._is_outdated = True

    def ready_ids(self) -> list[int]:
        versions = (self._versions[each] for each in self._stored if self._in_memory(each))
        return [version.lora_id for version in versions if self._is_current(version)]

    def engine_id_of(self, lora_id: int) -> int:
        return self._current.get(lora_id, lora_id)

    def ids_of(self, engine_ids: set[int]) -> set[int]:
        """As their callers know them."""
        known = (self._versions[each] for each in engine_ids & self._versions.keys())
        return (engine_ids - self._versions.keys()) | {
            each.lora_id for each in known if self._is_current(each)
        }

    def status(self) -> list[Status]:
        """Of each id's current version."""
        self._refresh()
        found = []
        for lora_id, engine_id in self._current.items():
            version, stored = self._versions[engine_id], self._stored.get(engine_id)
            state = "in folder" if stored is None else "in memory" if stored.in_memory else "on disk"
            if lora_id not in self._unloaded and not self._is_behind(version):
                found.append(Status(lora_id, version.name, state, stored.size if stored else 0, version.info))
        return found

    def memory_bytes(self) -> int:
        return sum(each.size for each in self._stored.values() if each.in_memory)

    def _find(self, source: Source) -> Version | None:
        self._refresh()
        if source.is_reload or source.lora_id not in self._current:
            return None
        version = self._versions[self._current[source.lora_id]]
        if (source.parts or version.parts) and (source.path != version.path or self._is_behind(version)):
            if source.path != version.path and (not version.parts or version.engine_id in self._busy()):
                raise mixes.id_is_taken().of(source.name)
            self._retire(source.lora_id)
            return None
        # A request that was made before a reload still names the old folder.
        if source.path != version.path and hash(source.path) not in self._earlier_paths.get(
            source.lora_id, ()
        ):
            # As in vLLM, an id that is cached or in use keeps its weights, whichever folder is named.
            self._update()
            stored = self._stored.get(version.engine_id)
            is_held = (stored and stored.is_cached) or version.engine_id in self._engine.in_use()
            if not (is_held and self._is_current(version)):
                return None
        self._versions[version.engine_id] = self._versions.pop(version.engine_id)
        return self._versions[version.engine_id]

    def _load(
        self, source: Source, key: str, version: Version | None, waits: bool, is_bound: bool = False
    ) -> tuple[Version, bool] | None:
        if key in self._loads and self._loads[key].version != version:  # another load has ended since
            self.cancel(key)
        if key not in self._loads:
            if source.parts and not version:
                self._drop_mixes(source, may_refuse=not waits)
            self._make_room(source.lora_id)
            self._loads[key] = _Load(source, version, self._stored_as(source, version))
        load = self._loads[key]
        load.asked, path = time.monotonic(), version.path if version else source.path
        replies = self._engine.prepare(source.request, path, LoadRequest(load.load_id, load.stored_as, waits))
        try:
            info = _agreed(replies, load)
            if info and source.parts and not version:
                self._check_mix(source, info)
        except AdapterRefused as refusal:
            self.cancel(key)
            raise refusal.of(source.name) from None
        if info is None:
            return None
        del self._loads[key]
        if version and (is_bound or info.digest == version.info.digest):
            self._update(StoreUpdate({load.load_id: version.engine_id}))
        else:
            version = self._commit(load, info)
        return version, not all(reply.was_in_memory for reply in replies)

    def _drop_mixes(self, source: Source, may_refuse: bool) -> None:
        """A caller that waits for its loads is the engine's own program, or a request that was admitted."""
        busy, versions = self._busy(), [each for each in self._versions.values() if each.parts]
        idle = {v.lora_id: v.parts for v in versions if self._is_current(v) and v.engine_id not in busy}
        others = [each.parts for each in versions if each.engine_id in busy]
        others += [load.source.parts for load in self._loads.values() if load.source.parts]
        try:
            dropped = mixes.to_drop(source.parts, idle, others, may_refuse)
        except AdapterRefused as refusal:
            raise refusal.of(source.name) from None
        for lora_id in dropped:
            self._retire(lora_id)

    def _check_mix(self, source: Source, info: AdapterInfo) -> None:
        if self._differ(source.parts, info.parts):
            raise changed_since_loaded()
        holder = self._versions.get(self._current.get(source.lora_id, 0))
        if holder and holder.path != source.path:
            raise mixes.id_is_taken()

    def _is_behind(self, version: Version) -> bool:
        """It is a mix, and one of its adapters has been replaced."""
        return self._differ(version.parts, version.info.parts) if version.parts else False

    def _differ(self, lora_ids: Sequence[int], digests: Sequence[str]) -> bool:
        """Offline, a mix may have adapters that were never loaded by themselves."""
        loaded = ((self._current.get(each), digest) for each, digest in zip(lora_ids, digests, strict=False))
        return any(each and self._versions[each].info.digest != digest for each, digest in loaded)

    def _busy(self) -> set[int]:
        earliest = time.monotonic() - _ARRIVAL_SECONDS
        self._admitted = {each: since for each, since in self._admitted.items() if since > earliest}
        return {*self._engine.in_use(), *map(self.engine_id_of, self._admitted)}

    def _stored_as(self, source: Source, version: Version | None) -> int:
        if version:
            return 0 if version.engine_id in self._missing else version.engine_id
        is_unknown = not (source.lora_id in self._versions or source.lora_id in self._current)
        return source.lora_id if is_unknown and not source.is_reload else 0  # a trainer may have added it

    def _commit(self, load: _Load, info: AdapterInfo) -> Version:
        source, in_use = load.source, self._engine.in_use()
        old = self._versions.get(self._current.get(source.lora_id, 0))
        is_same = old and old.info.digest == info.digest
        has_waiting = old and old.engine_id in in_use and info.takes_prompts_of(old.info)
        if old and (is_same or (has_waiting and not self._engine.is_running(old.engine_id))):
            engine_id = old.engine_id
        else:
            holder = self._versions.get(source.lora_id)
            is_taken = holder and (holder.engine_id in in_use or holder.lora_id != source.lora_id)
            is_taken = is_taken or (self._salts.knows(source.lora_id) and not self._engine.reaches_all())
            engine_id = next(self._spare_ids) if is_taken else source.lora_id
        if old and source.is_reload:
            self._earlier_paths.setdefault(source.lora_id, set()).add(hash(old.path))
        version = self._make_current(source, engine_id, info)
        if old and has_waiting:
            self._engine.move_waiting(old.engine_id, version)
        replaced = frozenset([old.engine_id] if old and old.engine_id != engine_id else ())
        self._update(StoreUpdate({load.load_id: engine_id}, replaced))
        return version

    def _make_current(self, source: Source, engine_id: int, info: AdapterInfo) -> Version:
        lora_id, name = source.lora_id, source.name
        # There is no end of mixes, so nothing is remembered of them.
        salt = info.digest[:32] if source.parts else self._salts.of(name, lora_id, info.digest)
        version = Version(lora_id, engine_id, name, source.path, info, salt, source.parts)
        self._versions.pop(engine_id, None)
        self._versions[engine_id], self._current[lora_id] = version, engine_id
        self._unloaded.discard(lora_id)
        return version

    def _retire(self, lora_id: int) -> None:
        self._current.pop(lora_id, None)
        self._earlier_paths.pop(lora_id, None)
        self._unloaded.discard(lora_id)
        self._admitted.pop(lora_id, None)
        for mix in (each for each in self._versions.values() if lora_id in each.parts):
            if self._is_current(mix):
                self._retire(mix.lora_id)

    def _make_room(self, lora_id: int) -> None:
        """Before a load, which is refused if it does not fit beside what vLLM has cached."""
        abandoned = time.monotonic() - _ABANDONED_SECONDS
        for key in [key for key, load in self._loads.items() if load.asked < abandoned]:
            self.cancel(key)
        in_use = set(self._engine.in_use()) if self._unloaded else set()
        for each in [each for each in self._unloaded - {lora_id} if self._current[each] not in in_use]:
            self._retire(each)
        if len(self._versions) > len(self._current):
            self._update()

    def _refresh(self) -> None:
        if self._is_outdated:
            self._update()

    def _update(self, update: StoreUpdate | None = None) -> None:
        """Tells the workers, hears what they hold, and then has them evict what is too much."""
        in_use = self._engine.in_use()
        unknown = self._send(update or StoreUpdate(), in_use)
        for lost in [self._versions[each] for each in self._missing - self._awaited]:
            if self._is_current(lost) and not lost.info.has_files:  # so there is nothing to read again
                self._retire(lost.lora_id)
        retired = (each for each, version in self._versions.items() if not self._is_current(version))
        forgotten = frozenset([*retired, *unknown]) - set(in_use)
        self._versions = {each: version for each, version in self._versions.items() if each not in forgotten}
        stored = {each: self._stored[each] for each in self._versions if each in self._stored}
        if (
            evictions := replace(eviction.plan(stored, in_use, self._limits), forgotten=forgotten)
        ) != _NOTHING:
            self._send(evictions, in_use)
        self._is_outdated = False

    def _send(self, update: StoreUpdate, in_use: list[int]) -> set[int]:
        """Returns what a trainer gave the workers, if vLLM evicted it before any request named it."""
        reports = self._engine.update(replace(update, in_use=frozenset(in_use)))
        for engine_id, info in reports[0].changed.items():
            self._follow_trainer(engine_id, info)
        everywhere = self._versions.keys() & set.intersection(*(set(each.stored) for each in reports))
        self._stored = {each: eviction.joined([r.stored[each] for r in reports]) for each in everywhere}
        self._missing = self._versions.keys() - everywhere
        self._awaited = self._missing.intersection(in_use)
        # The newest stay, since a dummy step may have emptied vLLM's cache before their first request.
        evicted = (
            [i for i, each in r.stored.items() if not (each.is_cached or i in self._versions)]
            for r in reports
        )
        return {engine_id for ids in evicted for engine_id in ids[: -self._limits.slots]}

    def _follow_trainer(self, engine_id: int, info: AdapterInfo | None) -> None:
        if (version := self._versions.get(engine_id)) and version.lora_id == engine_id and info:
            self._make_current(Source(engine_id, version.name, version.path), engine_id, info)
        elif engine_id in self._current:  # whichever id that version has in the workers
            self._retire(engine_id)

    def _is_current(self, version: Version) -> bool:
        return self._current.get(version.lora_id) == version.engine_id

    def _in_memory(self, engine_id: int) -> bool:
        return engine_id in self._stored and self._stored[engine_id].in_memory


_NOTHING = StoreUpdate()


def _agreed(replies: Sequence[Prepared], load: _Load) -> AdapterInfo | None:
    """None until every worker has answered. Raises a refusal unless all of them have one version."""
    if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
        raise refusal.error(load.source.name)
    if len(infos := [reply.info for reply in replies if reply.info]) < len(replies):
        return None
    # The last stage of a pipeline has the head, and the first has the encoders.
    info = replace(infos[-1], changes_encoders=any(each.changes_encoders for each in infos))
    if not info.has_files:
        return replace(info, digest=infos[0].digest)
    if len({each.digest for each in infos}) > 1:
        raise changed_while_read()
    if load.version and load.version.info.has_files and info.digest != load.version.info.digest:
        raise changed_since_loaded()
    if not (load.version or replies[0].was_in_memory) and load.source.extras not in (None, info.extras):
        raise changed_while_read()
    return info
