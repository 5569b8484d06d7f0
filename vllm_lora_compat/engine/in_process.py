"""Starts an engine in this process, so that its model can be looked at."""

import os
from collections.abc import Sequence
from typing import Any

from vllm_lora_compat.engine import package


def start_model(arguments: Sequence[str], program: str) -> Any:
    """Takes the engine's own command-line arguments. `program` is the name in the parser's errors."""
    prefix = package.NAME.upper()
    os.environ.setdefault(f"{prefix}_NO_USAGE_STATS", "1")
    os.environ[f"{prefix}_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine_args = package.find(".engine.arg_utils:EngineArgs")
    places = (".utils.argparse_utils", ".utils", ".common.utils")
    parser = package.find(*(f"{place}:FlexibleArgumentParser" for place in places))(prog=program)
    options = engine_args.add_cli_args(parser).parse_args(list(arguments))
    if package.find(*(f"{place}.executor.uniproc_executor:UniProcExecutor" for place in ("", ".v1"))):
        options.distributed_executor_backend = "uni"  # the CPU platform would start a worker process
    engine = package.find(".engine.llm_engine:LLMEngine").from_engine_args(engine_args.from_cli_args(options))
    executor = getattr(engine, "model_executor", None) or engine.engine_core.engine_core.model_executor
    return executor.driver_worker.model_runner.model
