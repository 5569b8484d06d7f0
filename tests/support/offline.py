"""A real `vllm.LLM`, in a process of its own.

The processes are forked from one that has already imported vLLM, which saves most of the start-up.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from tests.support import in_engine, machine
from tests.support.models import IMAGE_PROMPT
from tests.support.oracle import IMAGE, PROMPT, Completion


class EngineError(Exception):
    """Carries the names of the original error's classes, and its message."""


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    # An import that touched CUDA would leave it unusable in every fork.
    context.set_forkserver_preload(["torch"] if machine.GPU_DTYPE else in_engine.SLOW_IMPORTS)
    with mock.patch.dict(os.environ, machine.environment(), clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


@contextlib.contextmanager
def fresh_process(settings=None):
    ours, theirs = _context().Pipe()
    with tempfile.NamedTemporaryFile() as log:
        process = _context().Process(target=in_engine.serve, args=(theirs, settings or {}, log.name))
        process.start()
        theirs.close()
        engine = Engine(ours, Path(log.name), process.pid)
        try:
            yield engine
        finally:
            print(engine.log()[-8000:])  # pytest shows it if the test fails
            machine.stop_group(process.pid)
            process.join()


@contextlib.contextmanager
def offline(base, settings=None, **options):
    with fresh_process(settings) as engine:
        engine.run(in_engine.start, str(base.path), machine.SMALL | options)
        failure = re.search(r"could not run this model.*", engine.log())
        assert not failure, f"the probe {failure[0]}"
        yield engine


@contextlib.contextmanager
def planted(habit, base, settings=None, **options):
    """`habit` changes vLLM's model before the engine starts."""
    with fresh_process(settings) as engine:
        engine.run(habit)
        engine.run(in_engine.start, str(base.path), machine.SMALL | options)
        yield engine


class Engine:
    patience = 300  # seconds

    def __init__(self, connection, log, pid):
        self._connection, self.log, self.pid = connection, log.read_text, pid

    def start(self, function, *args):
        self._connection.send((function, args))

    def has_returned(self):
        return self._connection.poll()

    def run(self, function, *args):
        """Calls a function of `in_engine` there."""
        self.start(function, *args)
        if not self._connection.poll(self.patience):
            raise TimeoutError("the engine hangs")
        error, result = self._connection.recv()
        if error:
            raise EngineError(error)
        return result

    def complete(self, adapters, prompts=None, **sampling):
        """One batch, with None for the base model and for the image prompt."""
        prompts = prompts or [PROMPT] * len(adapters)
        image = {"prompt": IMAGE_PROMPT, "multi_modal_data": {"image": IMAGE}}
        inputs = [{"prompt_token_ids": prompt} if prompt else image for prompt in prompts]
        sampling = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 5} | sampling
        answers = self.run(in_engine.generate, inputs, [reference(adapter) for adapter in adapters], sampling)
        return [Completion(prompt, *answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def pool(self, task, adapters, prompts=None, as_probabilities=False):
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts or [PROMPT] * len(adapters)]
        return self.run(
            in_engine.pool, task, inputs, [reference(adapter) for adapter in adapters], as_probabilities
        )


def reference(adapter):
    """Takes an adapter, None, or a name, an id and a path."""
    return (
        adapter
        if adapter is None or isinstance(adapter, tuple)
        else (adapter.name, adapter.id, str(adapter.path))
    )
