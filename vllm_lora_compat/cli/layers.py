"""`layers`: starts the engine with dummy weights, and shows its module tree."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from vllm_lora_compat import settings
from vllm_lora_compat.cli import folders
from vllm_lora_compat.cli.installed import use_engine
from vllm_lora_compat.cli.report import FINE, PROBLEM, Report, Stop, Table, first_line, progress
from vllm_lora_compat.cli.tree import module_tree
from vllm_lora_compat.engine import package

_DEFAULTS = ("--enable-lora", "--enforce-eager", "--load-format", "dummy", "--max-model-len", "256")


def run(model: str, adapter: str | None, engine_arguments: Sequence[str]) -> Report:
    folder = folders.adapter_folder(adapter) if adapter else None
    prefix = use_engine().package.upper()
    os.environ.setdefault(f"{prefix}_NO_USAGE_STATS", "1")
    os.environ[f"{prefix}_ENABLE_V1_MULTIPROCESSING"] = "0"
    if folder:
        os.environ[settings.RESERVE] = ",".join([*settings.reserve(), str(folder)])
    progress(f"Starting the engine on {model}, with dummy weights ...")
    try:
        tree = module_tree(_start(model, engine_arguments), folder)
    except Exception as error:  # the engine's errors have no common class
        raise Stop(first_line(error), PROBLEM) from None
    rows = [
        [r.modules, r.layer, " + ".join(filter(None, [r.wrapper, *r.slot_layers])), r.keys] for r in tree.rows
    ]
    columns = 4 if folder else 3
    headings = ("Module", "Class", "LoRA wrapper and slot layers", "Adapter keys")
    blocks: list[Table | str] = [Table([row[:columns] for row in rows], headings[:columns])]
    if folder:
        blocks.append(f"Keys that land nowhere: {tree.nowhere or 'none'}")
    blocks += [f"Why: {tree.why}"] * bool(tree.why)
    return Report(dataclasses.asdict(tree), blocks, PROBLEM if tree.why else FINE)


def _start(model: str, arguments: Sequence[str]) -> Any:
    engine_args = package.find(".engine.arg_utils:EngineArgs")
    places = (".utils.argparse_utils", ".utils", ".common.utils")
    parser = package.find(*(f"{place}:FlexibleArgumentParser" for place in places))(prog="layers MODEL --")
    options = engine_args.add_cli_args(parser).parse_args(["--model", model, *_DEFAULTS, *arguments])
    if package.find(*(f"{place}.executor.uniproc_executor:UniProcExecutor" for place in ("", ".v1"))):
        options.distributed_executor_backend = "uni"  # the CPU platform would start a worker process
    engine = package.find(".engine.llm_engine:LLMEngine").from_engine_args(engine_args.from_cli_args(options))
    executor = getattr(engine, "model_executor", None) or engine.engine_core.engine_core.model_executor
    return executor.driver_worker.model_runner.model
