"""The processes that adapters' chat templates run in. Jinja's sandbox bounds neither time nor memory."""

from __future__ import annotations

import contextlib
import importlib
import os
import resource
import signal
import socket
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from vllm_lora_compat import channel
from vllm_lora_compat.engine.frontend.folder.sandbox import (
    MEMORY_BYTES,
    OUTPUT_LENGTH,
    PATIENCE_SECONDS,
    SECONDS,
)

if TYPE_CHECKING:
    from vllm_lora_compat.adapter.readers import JsonObject
    from vllm_lora_compat.engine.compat.types import TokenizersBackend

_COMPILED_LENGTH = 4 << 20  # Jinja works constants out as it compiles, and the server compiles it too
_FREE_SECONDS, _REST = 0.25, 3  # CPU time past the first is followed by a rest this many times as long
_NICENESS = 10


class _Late(BaseException):
    """Jinja swallows an Exception as it folds constants."""


def _stop(*_: object) -> NoReturn:
    raise _Late


def _compile(template: str) -> str | None:
    library: Any = importlib.import_module("transformers.utils.chat_template_utils")
    source = library._compile_jinja_template(template).environment.compile(template, raw=True)
    return "" if len(source) <= _COMPILED_LENGTH else None


def _answer(tokenizer: Any, only_compiles: bool, arguments: JsonObject) -> dict[str, str]:
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            if only_compiles:
                text = _compile(arguments["chat_template"])
            else:
                text = tokenizer.apply_chat_template(**arguments | {"tokenize": False, "return_dict": False})
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _Late:
        return {"error": f"it ran for more than {SECONDS} s"}
    except MemoryError:
        return {"error": f"it ran out of memory, of which it may take {MEMORY_BYTES >> 20} MiB"}
    except Exception as error:
        return {"error": str(error)[:1000] or type(error).__name__}
    return {"error": "its text is too long"} if text is None or len(text) > OUTPUT_LENGTH else {"text": text}


def _serve(tokenizer: TokenizersBackend, connection: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        while question := channel.receive(connection)[0]:
            started = time.process_time()
            signal.alarm(PATIENCE_SECONDS)  # which ends the process
            reply = _answer(tokenizer, **question)
            signal.alarm(0)
            # An adapter's chats take turns, so this bounds its share of a core.
            time.sleep(_REST * max(time.process_time() - started - _FREE_SECONDS, 0))
            channel.send(connection, reply)


def _limit_memory() -> None:
    """A container may already have a lower limit, which cannot be raised."""
    wanted = importlib.import_module("psutil").Process().memory_info().vms + MEMORY_BYTES
    given = (limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY)
    size = min([wanted, *given])
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


def main() -> None:
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    # One without a vocabulary, as each release of transformers renders in its own way.
    tokenizer = importlib.import_module("transformers.tokenization_utils_base").PreTrainedTokenizerBase()
    tokenizer.apply_chat_template([{"role": "user"}], chat_template=".", tokenize=False)  # for its imports
    _limit_memory()
    os.nice(_NICENESS)
    signal.signal(signal.SIGPROF, _stop)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none is left to be waited for
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    requests.close()
                    _serve(tokenizer, connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
