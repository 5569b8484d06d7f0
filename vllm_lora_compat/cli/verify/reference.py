"""PEFT's answers, with the adapter and without."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from vllm_lora_compat.adapter.saved import Adapter
from vllm_lora_compat.cli.report import counted, progress
from vllm_lora_compat.cli.verify.judging import Answers
from vllm_lora_compat.cli.verify.tasks import Task
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.plan.shapes import saved_rows
from vllm_lora_compat.plan.vocabulary import table_length


@torch.no_grad()
def answers(
    task: Task,
    base: str,
    folder: Path,
    adapter: Adapter,
    served_base: Answers,
    options: dict[str, Any],
    device: str,
) -> tuple[Answers, Answers | None]:
    """The second is None if the base model's head is random."""
    heads = [module for module in adapter.modules if is_in_head(module.name)]
    labels = {"num_labels": min(saved_rows(head) or 2 for head in heads)} if heads else {}
    progress(f"Loading {base} in float32 on {device} ...")
    model, is_random = _load(task.base_class or task.model_class, base, device, options)
    task.calibrate(model, served_base)
    untuned = None if is_random else _ask(task, model, "the base model")
    if task.base_class or (labels and labels["num_labels"] != model.config.num_labels):
        del model
        model, _ = _load(task.model_class, base, device, options | labels | {"ignore_mismatched_sizes": True})
    if (tokens := table_length(adapter)) and tokens != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(tokens)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        tuned = peft.PeftModel.from_pretrained(model, str(folder), torch_device=device).eval()
    return _ask(task, tuned, "PEFT"), untuned


def _load(model_class: str, base: str, device: str, options: dict[str, Any]) -> tuple[Any, bool]:
    # Eager attention, since the others leave out Gemma's soft cap.
    model, loading = getattr(transformers, model_class).from_pretrained(
        base, attn_implementation="eager", output_loading_info=True, **options
    )
    return model.to(device, torch.float32).eval(), any(map(is_in_head, loading["missing_keys"]))


def _ask(task: Task, model: Any, name: str) -> Answers:
    return [task.ask_model(model, probe) for probe in counted(f"Asking {name}", task.probes())]
