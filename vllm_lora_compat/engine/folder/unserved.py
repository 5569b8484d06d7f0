"""What a folder holds beside its weights, where the front end serves only the weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_lora_compat.adapter import extras
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.shared import reading
from vllm_lora_compat.engine.shared.deployment import Deployment
from vllm_lora_compat.refusal import AdapterRefused, Findings

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest


def check_in_worker(
    deployment: Deployment, request: LoRARequest, base_folder: Callable[[], Path], findings: Findings
) -> None:
    if deployment.serves_folders or reading.is_in_memory(request):
        return
    saved = extras.read_extras(reading.folder_of(request.lora_name, reading.path_of(request)), Findings())
    try:
        base = extras.read_extras(base_folder(), Findings())
    except AdapterRefused:
        base = extras.Extras()
    if symbols.GET_LORA_TOKENIZER.exists():  # which brings these two with it
        saved = replace(saved, templates={}, end_token="")
    findings.warnings += [extras.not_applied(*each) for each in extras.differences(saved, base)]
