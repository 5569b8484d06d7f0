"""A tenant's delays, made for real: storage that does not answer, and merges that never end."""

import contextlib
import fcntl
import signal
import time

import psutil


@contextlib.contextmanager
def stalled(*paths):
    """Under a lease, another process that opens the file waits. Linux allows that for 45 s."""
    usual = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with contextlib.ExitStack() as files:
        for path in paths:
            fcntl.fcntl(files.enter_context(path.open("rb")), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    signal.signal(signal.SIGIO, usual)


@contextlib.contextmanager
def hung_merges(server, count):
    """Waits for this many of the server's merges to begin, and stops their processes."""
    found, deadline = set(), time.monotonic() + 120
    try:
        while len(found) < count:
            assert time.monotonic() < deadline
            for child in set(server.process.children(recursive=True)) - found:
                with contextlib.suppress(psutil.Error):
                    if any(part.endswith("merging.process") for part in child.cmdline()):
                        child.suspend()
                        found.add(child)
            time.sleep(0.02)
        yield
    finally:
        for child in found:
            child.kill()
