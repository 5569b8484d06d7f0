"""What an adapter's own tokenizer and template cost a server's front end."""

import os
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.steps import BASE
from tests.support.adapters import Adapter, train
from tests.support.machine import reserve
from tests.support.models import scratch
from tests.support.server import FORKED, RUN_TIME_LOADING, Server, serve

ADAPTERS, REQUESTS = 1000, 300
CHAT = [{"role": "user", "content": "What is the capital of France? " * 20}]
INSTRUCT = replace(BASE, path=Path(f"{BASE.path}-Instruct"))


def measure() -> Iterator[tuple[str, str]]:
    bare = train(INSTRUCT, r=1, target_modules=r".*\.0\.self_attn\.q_proj")
    copied, own = bare.copy(), bare.copy()
    tokenizer = transformers.AutoTokenizer.from_pretrained(INSTRUCT.path)
    tokenizer.save_pretrained(copied.path)
    tokenizer.eos_token, tokenizer.chat_template = "<|endoftext|>", tokenizer.chat_template + "{# own #}"
    tokenizer.save_pretrained(own.path)
    settings = RUN_TIME_LOADING | reserve("none")
    with serve(INSTRUCT, settings=settings, command=FORKED, max_cpu_loras=2 * ADAPTERS + 8) as server:
        for adapter in (bare, copied, own):
            server.load(adapter)
        turns = [[_seconds(server, each) for each in (bare, copied, own)] for _ in range(REQUESTS)]
        usual, *others = (statistics.median(column) * 1000 for column in zip(*turns, strict=True))
        kinds = {"a copy of the base's": copied, "one tokenizer and template of their own": own}
        for (kind, adapter), milliseconds in zip(kinds.items(), others, strict=True):
            yield f"Rendering a chat, with {kind}", f"{milliseconds - usual:+.2f} ms on {usual:.2f} ms"
            yield f"{ADAPTERS} adapters with {kind}", f"{_growth(server, adapter) / 2**20:+.1f} MiB"


def _seconds(server: Server, adapter: Adapter) -> float:
    started = time.perf_counter()
    server.call("/tokenize", model=adapter.name, messages=CHAT)
    return time.perf_counter() - started


def _growth(server: Server, adapter: Adapter) -> int:
    """Of the API server's resident memory. Each folder has links to the same files, to spare the disk."""
    before = server.process.memory_info().rss
    for number in range(ADAPTERS):
        path = scratch() / f"{adapter.name}-{number}"
        server.load(replace(adapter, path=shutil.copytree(adapter.path, path, copy_function=os.link)))
    return server.process.memory_info().rss - before
