"""Decides when each background load begins, so that a load that hangs holds up no other folder's."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path

from vllm_lora_compat.adapter import files, limits

AT_ONCE = 3
TURN_SECONDS = 0.25  # a load that takes longer goes on, but no longer counts among those three
MOST = 32  # of all that run
_SHARE_OF_MEMORY = 4  # beyond the three, the files of all that run may fill a quarter of the allowance
Begin = Callable[[], Callable[[], None]]  # is called in the engine's thread, and gives what runs in another


@dataclass
class _Turn:
    path: str
    begin: Begin
    future: futures.Future[None] = field(default_factory=futures.Future)
    started: float = 0
    size: int = 0  # of its files, once storage has answered


class Turns:
    """Only the engine's own thread calls these methods."""

    def __init__(self) -> None:
        self._waiting: list[_Turn] = []
        self._running: list[_Turn] = []

    def submit(self, path: str, begin: Begin) -> futures.Future[None]:
        self._waiting.append(turn := _Turn(path, begin))
        self.start_due()
        return turn.future

    def start_due(self) -> None:
        """In the order of their arrival, and one at a time for each folder."""
        self._running = [turn for turn in self._running if not turn.future.done()]
        for turn in self._waiting:
            is_free = all(other.path != turn.path for other in self._running)
            if is_free and self._has_room() and turn.future.set_running_or_notify_cancel():
                turn.started = time.monotonic()
                self._running.append(turn)
                # A daemon, since a read from storage that has stalled cannot be interrupted.
                threading.Thread(
                    target=_run, args=(turn, turn.begin()), name="lora-compat", daemon=True
                ).start()
        self._waiting = [turn for turn in self._waiting if not (turn.started or turn.future.cancelled())]

    def _has_room(self) -> bool:
        if len(self._running) < AT_ONCE:
            return True
        recent = sum(time.monotonic() - turn.started < TURN_SECONDS for turn in self._running)
        size = sum(turn.size for turn in self._running)
        return (
            recent < AT_ONCE
            and len(self._running) < MOST
            and size < limits.host_allowance() // _SHARE_OF_MEMORY
        )


def _run(turn: _Turn, work: Callable[[], None]) -> None:
    try:
        with contextlib.suppress(OSError, ValueError):  # the load itself says what is wrong with the path
            turn.size = files.size_of(Path(turn.path))
        work()
    finally:
        turn.future.set_result(None)
