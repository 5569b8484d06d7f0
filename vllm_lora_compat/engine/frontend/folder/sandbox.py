"""Renders chat templates in processes of their own, which are forked from one that has the libraries."""

import json
import pickle
import select
import socket
import subprocess
import sys
import threading
from typing import Any

SECONDS = 1  # of CPU time
PATIENCE_SECONDS = 30  # on the clock, for what a signal cannot interrupt
MEMORY_BYTES = 512 << 20
OUTPUT_LENGTH = 32 << 20
_START_SECONDS, _MOST_IDLE = 120, 4


class TemplateFailed(ValueError):
    pass


class _Parent:
    """It never runs a template. Importing transformers takes seconds, and a fork takes milliseconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process is None or self._process.poll() is not None:
                self._requests, its = socket.socketpair()
                with its:
                    line = [sys.executable, "-m", f"{__package__}.render_process"]
                    self._process = subprocess.Popen(line, stdin=its.fileno())
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        return ours


class _Process:
    def __init__(self) -> None:
        with _parent.fork() as connection:  # it stays open for as long as the pipe
            connection.settimeout(_START_SECONDS)
            self._pipe = connection.makefile("rwb")
            self._ended = select.poll()
            self._ended.register(connection, select.POLLIN)

    def is_alive(self) -> bool:
        return not self._ended.poll(0)

    def ask(self, question: bytes) -> dict[str, str]:
        self._pipe.write(question)
        self._pipe.flush()
        return dict(json.loads(self._pipe.readline()))  # never a pickle, in case a template has escaped


_parent = _Parent()
_idle: list[_Process] = []


def check_compiles(template: str) -> None:
    _ask(True, {"chat_template": str(template)})


def render(template: str, conversation: object, **variables: Any) -> str:
    return _ask(False, {**variables, "chat_template": str(template), "conversation": conversation})


def _ask(only_compiles: bool, arguments: dict[str, Any]) -> str:
    """A process ends when its pipe is dropped."""
    question = pickle.dumps((only_compiles, arguments))
    try:
        process = _take()
        reply = process.ask(question)
    except (OSError, ValueError):
        raise TemplateFailed("the process that renders it stopped, or did not answer in time") from None
    if len(_idle) < _MOST_IDLE:
        _idle.append(process)
    if "error" in reply:
        raise TemplateFailed(reply["error"])
    return reply["text"]


def _take() -> _Process:
    try:
        while not (process := _idle.pop()).is_alive():
            pass
    except IndexError:
        return _Process()
    return process
