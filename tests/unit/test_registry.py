"""The registry, driven through drawn sequences of events beside two simulated workers."""

import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from vllm_lora_compat.engine.core import eviction
from vllm_lora_compat.engine.core.registry import Registry, Source
from vllm_lora_compat.engine.core.salts import Salts
from vllm_lora_compat.engine.messages import AdapterInfo, Prepared, Refusal, Stored, StoreReport
from vllm_lora_compat.refusal import AdapterRefused

SIZE = eviction.WAITING_BYTES  # so that one version can wait in memory
IDS = st.integers(1, 4)


@dataclass
class Worker:
    folders: dict
    memory: dict = field(default_factory=dict)  # digests, by engine id
    disk: dict = field(default_factory=dict)
    cached: list = field(default_factory=list)  # vLLM's cache, which holds one
    loads: dict = field(default_factory=dict)
    is_slow: bool = False
    is_failing: bool = False

    def holds(self, engine_id):
        return self.memory.get(engine_id) or self.disk.get(engine_id)

    def prepare(self, path, load):
        if self.is_slow and not load.waits and load.load_id not in self.loads:
            return Prepared()
        digest = None if self.is_failing else self.holds(load.stored_as) or self.folders.get(path)
        info = digest and AdapterInfo(digest, "")
        refusal = None if digest else Refusal("not-found", "it is gone", "")
        return self.loads.setdefault(load.load_id, Prepared(info, load.stored_as in self.memory, refusal))

    def update(self, update):
        for load_id, engine_id in update.ended_loads.items():
            if (load := self.loads.pop(load_id, None)) and engine_id:
                self.memory[engine_id] = load.info.digest
                if self.disk.get(engine_id) != load.info.digest:
                    self.disk.pop(engine_id, None)
        self.disk |= {each: self.memory[each] for each in update.to_disk}
        for place, ids in ((self.memory, update.out_of_memory), (self.disk, update.off_disk)):
            for each in ids | update.forgotten:
                place.pop(each, None)
        self.cached = [each for each in self.cached if each not in update.replaced | update.forgotten]
        held = self.memory.keys() | self.disk.keys()
        return StoreReport(
            {i: Stored(SIZE, i in self.cached, i in self.memory, i in self.disk, True) for i in held}
        )


@dataclass
class Request:
    version: object
    has_begun: bool = False


class Engine:
    def __init__(self):
        self.folders, self.requests = {}, []
        self.workers = [Worker(self.folders), Worker(self.folders)]

    def prepare(self, _request, path, load):
        return [worker.prepare(path, load) for worker in self.workers]

    def update(self, update):
        return [worker.update(update) for worker in self.workers]

    def reaches_all(self):
        return True

    def in_use(self):
        line = sorted(self.requests, key=lambda request: not request.has_begun)
        return list(dict.fromkeys(request.version.engine_id for request in line))

    def is_running(self, engine_id):
        return any(each.has_begun and each.version.engine_id == engine_id for each in self.requests)

    def move_waiting(self, engine_id, version):
        for request in self.requests:
            if request.version.engine_id == engine_id and not request.has_begun:
                request.version = version


class Life(RuleBasedStateMachine):
    @initialize(on_disk=st.sampled_from([0, 1, 99]))
    def start(self, on_disk):
        self.engine, self.on_disk, self.numbers = Engine(), on_disk, itertools.count()
        self.registry = Registry(self.engine, eviction.Limits(1, on_disk * SIZE))
        self.loaded, self.unloaded, self.pending = {}, set(), {}  # the digest that each id must serve
        self.salts = {}
        for lora_id in range(1, 5):
            self.overwrite(lora_id)

    def source(self, lora_id, is_reload=False):
        return Source(lora_id, f"name-{lora_id}", f"/{lora_id}", is_reload)

    def check(self, source, version):
        lora_id, digest = source.lora_id, version.info.digest
        if not (source.is_reload or lora_id in self.unloaded):
            assert self.loaded.get(lora_id, digest) == digest
        assert self.salts.setdefault((source.name, version.salt), digest) == digest
        assert all(worker.holds(version.engine_id) == digest for worker in self.engine.workers)
        self.loaded[lora_id] = digest

    def may_be_refused(self, source):
        """With room on disk, nothing that happens to a folder or a worker's files reaches a loaded name."""
        is_new = source.is_reload or source.lora_id in self.unloaded or source.lora_id not in self.loaded
        return is_new or self.on_disk < 99 or any(worker.is_failing for worker in self.engine.workers)

    @rule(lora_id=IDS)
    def overwrite(self, lora_id):
        self.engine.folders[f"/{lora_id}"] = f"version-{next(self.numbers)}"

    @rule(lora_id=IDS)
    def delete(self, lora_id):
        self.engine.folders.pop(f"/{lora_id}", None)

    @rule(lora_id=IDS, is_reload=st.booleans(), waits=st.booleans())
    def load(self, lora_id, is_reload, waits):
        key = f"reload-{next(self.numbers)}" if is_reload else str(lora_id)
        self.ask(key, self.source(lora_id, is_reload), waits)

    @precondition(lambda self: self.pending)
    @rule(is_cancelled=st.booleans())
    def ask_again(self, is_cancelled):
        key = next(iter(self.pending))
        if is_cancelled:
            self.registry.cancel(key)
            del self.pending[key]
        else:
            self.ask(key, self.pending[key], False)

    def ask(self, key, source, waits):
        self.pending.pop(key, None)
        try:
            found = self.registry.admit(source, key, waits)
        except AdapterRefused:
            for worker in self.engine.workers:  # a failure is remembered until its load has ended
                assert len(worker.loads) <= len(self.pending)
            return
        if found is None:
            self.pending[key] = source
        else:
            self.check(source, found[0])

    @rule(lora_id=IDS)
    def request(self, lora_id):
        try:
            version = self.registry.version_for(source := self.source(lora_id))
        except AdapterRefused:
            assert self.may_be_refused(source)
        else:
            self.check(source, version)
            self.engine.requests.append(Request(version))

    @precondition(lambda self: self.engine.requests)
    @rule(finishes=st.booleans())
    def step(self, finishes):
        for engine_id in self.registry.missing_soon():
            try:
                self.registry.read_again(engine_id, None)
            except AdapterRefused:
                assert self.on_disk < 99
                self.engine.requests = [r for r in self.engine.requests if r.version.engine_id != engine_id]
                return
        request = min(self.engine.requests, key=lambda each: not each.has_begun)
        request.has_begun, engine_id = True, request.version.engine_id
        for worker in self.engine.workers:
            assert worker.holds(engine_id) == request.version.info.digest
            worker.memory[engine_id], worker.cached = worker.holds(engine_id), [engine_id]
        self.engine.requests = [each for each in self.engine.requests if not (finishes and each is request)]

    @precondition(lambda self: self.engine.requests)
    @rule()
    def abort(self):
        self.engine.requests.pop()

    @rule(lora_id=IDS)
    def remove(self, lora_id):
        self.registry.remove(lora_id)
        self.loaded.pop(lora_id, None)

    @rule(lora_id=IDS)
    def unload(self, lora_id):
        self.registry.unload(lora_id)
        self.unloaded.add(lora_id)

    @rule(rank=st.integers(0, 1), is_slow=st.booleans(), is_failing=st.sampled_from([False, False, True]))
    def change_a_worker(self, rank, is_slow, is_failing):
        self.engine.workers[rank].is_slow, self.engine.workers[rank].is_failing = is_slow, is_failing

    @invariant()
    def workers_agree_and_stay_within_the_limits(self):
        first, second = self.engine.workers
        assert (first.memory, first.disk) == (second.memory, second.disk)
        assert len(first.disk) <= self.on_disk + 3  # with those that are about to be used
        assert len(first.memory.keys() | first.disk.keys()) <= 4 + len(self.engine.requests) + 8

    @invariant()
    def no_request_is_left_with_other_weights(self):
        for request in self.engine.requests:
            assert self.engine.workers[0].holds(request.version.engine_id) in (
                None,
                request.version.info.digest,
            )


TestLife = Life.TestCase
TestLife.settings = settings(
    max_examples=150, stateful_step_count=60, deadline=None, derandomize=True, database=None
)


@pytest.fixture
def engine():
    engine = Engine()
    engine.folders |= {"/1": "first", "/2": "second", "/3": "third"}
    return engine


def test_workers_that_read_different_files_accept_nothing(engine):
    registry, engine.workers[1].is_slow = Registry(engine, eviction.Limits(1, 0)), True
    source = Source(1, "a", "/1")
    assert registry.admit(source, "key", waits=False) is None
    engine.folders["/1"], engine.workers[1].is_slow = "newer", False
    with pytest.raises(AdapterRefused, match="changed while"):
        registry.admit(source, "key", waits=False)
    assert not any(worker.memory or worker.loads for worker in engine.workers)


def test_a_front_end_that_read_other_files_fails_the_load(engine):
    with pytest.raises(AdapterRefused, match="changed while"):
        Registry(engine, eviction.Limits(1, 0)).admit(Source(1, "a", "/1", extras="other"), "key")


def test_a_request_from_before_a_reload_gets_the_new_folder(engine):
    registry = Registry(engine, eviction.Limits(1, 0))
    for path in ("/1", "/2", "/3"):
        registry.admit(Source(1, "a", path, is_reload=path != "/1"), path)
    assert [registry.version_for(Source(1, "a", path)).path for path in ("/1", "/2", "/3")] == ["/3"] * 3
    registry.remove(1)
    assert registry.version_for(Source(1, "a", "/1")).info.digest == "first"


def test_unchanged_files_keep_stocks_hashes_however_often_they_are_loaded():
    salts = Salts()
    assert [salts.of("a", lora_id, "v1") for lora_id in (1, 1, 2)] == ["", "", ""]


def test_other_weights_under_a_used_name_or_id_get_a_salt_that_replicas_share():
    loads = [("a", 1, "v1"), ("a", 2, "v2"), ("b", 1, "v3"), ("a", 2, "v2")]
    ours, theirs = ([salts.of(*load) for load in loads] for salts in (Salts(), Salts()))
    assert ours == theirs and len(set(ours)) == 3 and ours[1] == ours[3]


def test_the_same_files_under_a_name_that_had_others_get_a_salt():
    salts = Salts()
    assert [bool(salts.of(*load)) for load in (("a", 1, "v1"), ("b", 2, "v2"), ("b", 1, "v1"))] == [
        False,
        False,
        True,
    ]


def test_where_only_the_first_worker_hears_of_a_load_an_id_is_never_given_other_weights(engine):
    registry, engine.reaches_all = Registry(engine, eviction.Limits(1, 0)), lambda: False
    first, second = (registry.version_for(Source(1, "a", path)) for path in ("/1", "/2"))
    assert first.engine_id == 1 != second.engine_id and second.info.digest == "second"


def test_weights_that_come_back_do_not_get_blocks_that_running_requests_filled_meanwhile():
    salts = Salts()
    assert len({salts.of("a", 1, digest) for digest in ("v1", "v2", "v1")}) == 3
