"""`layers`: starts the engine with dummy weights, and shows its module tree."""

import dataclasses
import os
from collections.abc import Sequence

from vllm_lora_compat import settings
from vllm_lora_compat.cli import folders
from vllm_lora_compat.cli.installed import use_engine
from vllm_lora_compat.cli.report import FINE, PROBLEM, Report, Stop, Table, first_line, progress
from vllm_lora_compat.cli.tree import module_tree
from vllm_lora_compat.engine.in_process import start_model

_DEFAULTS = ("--enable-lora", "--enforce-eager", "--load-format", "dummy", "--max-model-len", "256")


def run(model: str, adapter: str | None, engine_arguments: Sequence[str]) -> Report:
    folder = folders.adapter_folder(adapter) if adapter else None
    use_engine()
    if folder:
        os.environ[settings.RESERVE] = settings.as_reserve([*settings.reserve(), str(folder)])
    progress(f"Starting the engine on {model}, with dummy weights ...")
    try:
        live = start_model(["--model", model, *_DEFAULTS, *engine_arguments], "layers MODEL --")
        tree = module_tree(live, folder)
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
