"""Renders chat templates in processes of their own, which are started when one is needed."""

import json
import pickle
import select
import subprocess
import sys
from typing import Any

SECONDS = 1  # of CPU time
MEMORY_BYTES = 512 << 20
OUTPUT_LENGTH = 32 << 20
_START_SECONDS, _PATIENCE_SECONDS = 120, 10  # the second is for what a signal cannot interrupt
_idle: list["_Process"] = []


class TemplateFailed(ValueError):
    pass


class _Process:
    def __init__(self) -> None:
        line = [sys.executable, "-m", f"{__package__}.render_process"]
        self._process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._reply(_START_SECONDS)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: bytes) -> dict[str, str]:
        assert self._process.stdin is not None
        self._process.stdin.write(question)
        self._process.stdin.flush()
        return self._reply(_PATIENCE_SECONDS)

    def _reply(self, seconds: float) -> dict[str, str]:
        assert self._process.stdout is not None
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        if not (line := waiting.poll(1000 * seconds) and self._process.stdout.readline()):
            self._process.kill()
            self._process.communicate()
            raise TemplateFailed("the process that renders it stopped, or did not answer in time")
        return dict(json.loads(line))  # never a pickle, in case a template has escaped


def check_compiles(template: str) -> None:
    _ask(True, {"chat_template": template})


def render(template: str, conversation: object, **variables: Any) -> str:
    return _ask(False, {**variables, "chat_template": template, "conversations": [conversation]})


def _ask(only_compiles: bool, arguments: dict[str, Any]) -> str:
    question, process = pickle.dumps((only_compiles, arguments)), _take()
    reply = process.ask(question)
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
