"""Starts the process that runs PEFT, answers its questions, and ends it."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from multiprocessing import Pipe

from torch import Tensor

from vllm_lora_compat.plan.merging.messages import BaseWeight, Merged, MergeRequest, Need, receive, send
from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code

# For each answer. A full SVD, the slowest that a method does, takes about half of the second.
SECONDS, SECONDS_PER_WEIGHT = 120.0, 1e-5
_SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
_THREADS = 4


def merged_layers(
    request: MergeRequest, read: Callable[[str], tuple[Tensor, Tensor]], waiting: Callable[[], None]
) -> Generator[Merged, None, None]:
    """`waiting` is called every second, and may raise to stop."""
    ours, theirs = Pipe()
    line = [sys.executable, "-m", f"{__package__}.process", str(theirs.fileno())]
    threads = {"OMP_NUM_THREADS": str(min(_THREADS, (os.cpu_count() or 1) // 4 or 1))}
    with ours, theirs, contextlib.ExitStack() as running:
        process = running.enter_context(
            subprocess.Popen(line, pass_fds=[theirs.fileno()], env=os.environ | _SETTINGS | threads)
        )
        running.callback(process.kill)
        theirs.close()
        weights = 0  # that it has been given since its last result
        try:
            send(ours, request)
            while True:
                _wait(ours.poll, SECONDS + SECONDS_PER_WEIGHT * weights, waiting)
                match receive(ours):
                    case Need(name):
                        base = read(name)
                        weights += base[0].numel()
                        send(ours, BaseWeight(*base))
                    case Merged() as merged:
                        weights = 0
                        yield merged
                    case AdapterRefused() as refusal:
                        raise refusal
                    case _:
                        return
        except (EOFError, ConnectionError):
            cause = f"the process in which PEFT merged it ended with status {process.wait()}"
            raise AdapterRefused(Code.INTERNAL, cause, "The engine's log may have the details.") from None


def _wait(poll: Callable[[float], bool], seconds: float, waiting: Callable[[], None]) -> None:
    end = time.monotonic() + seconds
    waiting()
    while not poll(1):
        waiting()
        if time.monotonic() > end:
            cause = f"PEFT took more than {seconds:.0f} s over one layer"
            raise AdapterRefused(Code.TOO_LARGE, cause, f"{MERGE}.")
