"""Drawn sequences of all that can happen to an adapter, held to the rule in docs/versions.md."""

import functools
import itertools
import random
import shutil
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from tests.support import in_engine, oracle, queueing
from tests.support.adapters import train
from tests.support.machine import NO_DISK, RELEASE, reserve
from tests.support.models import base_model, retrained
from tests.support.offline import EngineError, offline, reference
from tests.support.oracle import EFFECT, PROMPT, TOLERANCE, Completion

pytestmark = pytest.mark.releases(">=0.15")
LONG_PROMPT = PROMPT * 14  # more than one block of the prefix cache
WEIGHTS = {"queue": 9, "step": 5, "reload": 4, "unload": 1, "abort": 1, "delete": 1, "rebase": 1, "idle": 1}


@dataclass
class Name:
    id: int
    weights: object  # the adapter that its folder is a copy of
    path: object

    def reference(self):
        return f"name-{self.id}", self.id, str(self.path)


class World:
    """One slot and one cached adapter, so each request for another name is an eviction."""

    def __init__(self, engine, versions, bases, seed, may_park):
        self.engine, self.versions, self.bases, self.draw = engine, versions, bases, random.Random(seed)
        self.names = [Name(i, versions[i % 4], versions[i % 4].copy().path) for i in range(1, 6)]
        self.waiting, self.may_park, self.seen = {}, may_park, Counter()  # a name and the weights it must get
        self.deleted, self.numbers = set(), itertools.count()

    def queue(self, name):
        request = f"request-{next(self.numbers)}"
        try:
            self.engine.run(queueing.queue, request, LONG_PROMPT, name.reference())
        except EngineError as error:
            assert "not-found" in str(error) and not name.path.exists()
            self.seen["refused"] += 1
        else:
            self.waiting[request] = name, name.weights

    def reload(self, name):
        new, is_moved = self.draw.choice(self.versions), self.draw.random() < 0.6
        old = name.path
        if is_moved:
            name.path = new.copy().path
        else:
            shutil.copytree(new.path, name.path, dirs_exist_ok=True)
        self.engine.run(in_engine.reload, name.reference())
        name.weights = new
        self.deleted |= {each for each, (other, _) in self.waiting.items() if other is name}
        if is_moved:  # as a trainer that keeps only its last checkpoint does
            shutil.rmtree(old, ignore_errors=True)

    def unload(self, name):
        self.engine.run(in_engine.remove, name.id)

    def delete(self, name):
        shutil.rmtree(name.path, ignore_errors=True)
        self.deleted |= {request for request, (other, _) in self.waiting.items() if other is name}

    def abort(self, _name):
        for request in list(self.waiting)[-1:]:
            self.engine.run(queueing.abort, request)
            del self.waiting[request]

    def idle(self, _name):
        self.engine.run(queueing.take_a_dummy_step)

    def rebase(self, _name):
        if RELEASE.release >= (0, 35):
            self.bases.reverse()
            self.engine.run(in_engine.reload_base, str(self.bases[0].path), "path")
            self.engine.run(queueing.forget_prefixes)

    def step(self, _name=None):
        for request, (tokens, logprobs) in self.engine.run(queueing.step).items() if self.waiting else ():
            name, weights = self.waiting.pop(request)
            self.seen["answered" if tokens else "failed"] += 1
            if not tokens:  # it had to be read again, and could not be
                assert self.may_park
                assert request in self.deleted or not name.path.exists()
                continue
            answer, base = Completion(LONG_PROMPT, tokens, logprobs), self.bases[0]
            gaps = {each: oracle.error(on(each, base), answer, base) for each in self.versions}
            assert gaps[weights] < TOLERANCE
            assert sorted(gaps.values())[1] > EFFECT * TOLERANCE


@functools.cache
def on(adapter, base):
    return replace(adapter, base=base).oracle


@pytest.mark.parametrize(
    ("seed", "may_park"),
    [
        (0, False),
        pytest.param(1, False, marks=pytest.mark.slow),
        pytest.param(2, True, marks=pytest.mark.slow),
    ],
)
def test_a_request_gets_the_weights_of_the_last_load(seed, may_park):
    base = base_model("qwen3_shallow")
    versions = [train(base, seed=number, use_dora=number > 1) for number in range(4)]
    bases = [base, retrained(base, f"life-{seed}", lambda _key: True)]
    options = {"max_loras": 1, "max_num_seqs": 1, "enable_prefix_caching": True, "async_scheduling": False}
    with offline(base, reserve("dora") | (NO_DISK if may_park else {}), **options) as engine:
        engine.run(queueing.watch_files, 0 if may_park else None)
        world = World(engine, versions, bases, seed, may_park)
        for action in world.draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=160):
            getattr(world, action)(world.draw.choice(world.names))
        for _ in range(2 * len(world.waiting)):
            world.step()
        assert not world.waiting and not engine.run(queueing.files_read_in_steps)
        assert world.seen["answered"] > 30


@pytest.mark.slow
@pytest.mark.releases(">=0.35")
def test_a_load_starts_again_if_the_base_weights_are_replaced_under_it():
    base = base_model("qwen3_shallow")
    adapter, newer = train(base, use_dora=True), retrained(base, "under-a-load", lambda _key: True)
    with offline(base, reserve("dora")) as engine:
        replace_base = functools.partial(in_engine.reload_base, str(newer.path), "path")
        engine.run(queueing.begin_loading, reference(adapter), replace_base)
        oracle.assert_matches_peft(replace(adapter, base=newer), *engine.complete([adapter]))
