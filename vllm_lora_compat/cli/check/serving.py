"""A server's command line: read to see what fits, or written to fit an adapter."""

import argparse
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from vllm_lora_compat import settings
from vllm_lora_compat.cli.report import Stop
from vllm_lora_compat.engine.late_start import path_in
from vllm_lora_compat.engine.releases import Range
from vllm_lora_compat.plan.room import DEFAULT_RANK


@dataclass
class Server:
    model: str | None = None
    enable_lora: bool = True
    lora_modules: list[str] = field(default_factory=list)
    max_lora_rank: int = DEFAULT_RANK
    max_loras: int = 1
    enable_tower_connector_lora: bool = False
    enable_lora_embedding_modules: bool = False
    tokenizer: str | None = None
    dtype: str = "auto"
    runner: str = ""
    convert: str = ""
    task: str = ""
    max_lora_cls_labels: int = 0

    @property
    def pooling_task(self) -> str:
        chosen = next((name for name in (self.convert, self.task) if name in ("classify", "embed")), "")
        return chosen or ("embed" if self.runner == "pooling" else "")

    @property
    def static_paths(self) -> list[str]:
        if bad := [entry for entry in self.lora_modules if not path_in(entry)]:
            raise Stop(f"--lora-modules takes NAME=PATH, or JSON with a path, not {bad[0]}.")
        return [path_in(entry) for entry in self.lora_modules]

    @property
    def is_closed(self) -> bool:
        return bool(self.lora_modules) and not settings.is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING")


def read_arguments(arguments: Sequence[str]) -> Server:
    """From the arguments of `vllm serve`, with or without those two words. Most do not matter here."""
    words = list(arguments[2:] if list(arguments[1:2]) == ["serve"] else arguments)
    parser = argparse.ArgumentParser(prog="check ADAPTER --", add_help=False, allow_abbrev=False)
    for name, default in vars(Server(enable_lora=False)).items():
        flags = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        if isinstance(default, bool):
            parser.add_argument(*flags, action="store_true")
        else:
            kind = int if isinstance(default, int) else str
            parser.add_argument(
                *flags, default=default, type=kind, nargs="+" if isinstance(default, list) else None
            )
    if words and not words[0].startswith("-"):
        words.insert(0, "--model")
    return Server(**vars(parser.parse_known_args(words)[0]))


def command_line(base: str, adapter: str, task: str, release: Version, needs_tokenizer: bool) -> str:
    """Everything else that a start-up adapter needs, the plugin sets itself."""
    name = "".join(char if char.isalnum() or char in "._" else "-" for char in Path(adapter).resolve().name)
    words = [
        "vllm",
        "serve",
        _as_value(base),
        "--enable-lora",
        "--lora-modules",
        f"{name.lstrip('-') or 'adapter'}={adapter}",
    ]
    if task != "generate":
        words += (
            ["--runner", "pooling", "--convert", task] if release in Range("0.10.1") else ["--task", task]
        )
    return shlex.join([*words, *(["--tokenizer", _as_value(adapter)] * needs_tokenizer)])


def _as_value(path: str) -> str:
    """A base model's name comes from the adapter, and must not pass for a flag."""
    return f"{os.curdir}{os.sep}{path}" if path.startswith("-") else path
