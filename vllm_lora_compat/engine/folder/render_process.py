"""The process that adapters' chat templates run in. Jinja's sandbox bounds neither time nor memory."""

import contextlib
import importlib
import json
import os
import pickle
import resource
import signal
import sys
from typing import Any, NoReturn

from vllm_lora_compat.engine.folder.sandbox import MEMORY_BYTES, OUTPUT_LENGTH, SECONDS

_COMPILED_LENGTH = 4 << 20  # Jinja works constants out as it compiles, and the server compiles it too


class _Late(BaseException):
    """Jinja swallows an Exception as it folds constants."""


def _stop(*_: object) -> NoReturn:
    raise _Late


def _answer(library: Any, is_first: bool, arguments: dict[str, Any]) -> dict[str, str]:
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            if is_first:
                template = arguments["chat_template"]
                source = library._compile_jinja_template(template).environment.compile(template, raw=True)
                text = "" if len(source) <= _COMPILED_LENGTH else None
            else:
                (text,), _ = library.render_jinja_template(**arguments)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _Late:
        return {"error": f"it ran for more than {SECONDS} s"}
    except MemoryError:
        return {"error": f"it needs more than {MEMORY_BYTES >> 20} MiB"}
    except Exception as error:
        return {"error": str(error)[:1000] or type(error).__name__}
    return {"error": "its text is too long"} if text is None or len(text) > OUTPUT_LENGTH else {"text": text}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no reply
    library = importlib.import_module("transformers.utils.chat_template_utils")
    library._compile_jinja_template("")  # with all that it imports
    size = importlib.import_module("psutil").Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    signal.signal(signal.SIGPROF, _stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    print("{}", file=replies, flush=True)
    with contextlib.suppress(EOFError):
        while True:
            print(json.dumps(_answer(library, *pickle.load(sys.stdin.buffer))), file=replies, flush=True)


if __name__ == "__main__":
    main()
