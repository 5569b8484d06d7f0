"""Tells a trainer's own notes in the config from the switch of a LoRA variant that is new to us."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from importlib import metadata

from packaging.version import Version

from vllm_lora_compat.adapter import fields
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

# PEFT switches its variants on with fields named like this, and some keep the usual keys.
_SWITCH = re.compile(r"use_(.+)|(.+)_config")
_VARIANT = re.compile(r"ora(?![a-z])")  # as DoRA and MoRA are named; a fork of PEFT may define it
# How the run was set up. None of these changes what a trained adapter computes.
_TRAINING = re.compile(
    r"q?lora|peft|(base_)?model|(kv_)?cache|.*checkpoint.*|train.*|sft|dpo|quanti[sz]ation|bnb.*|[48]bit|b?fp?16"
    r"|flash.*|liger.*|unsloth|deepspeed|fsdp|wandb|optim.*|(lr_)?scheduler|data.*|tokenizer|generation"
)


def check(field: str, values: Mapping[str, object], written_by: Version | None, findings: Findings) -> None:
    """For a field that is set. A variant with tensors of its own is also refused for those."""
    switch = _SWITCH.fullmatch(field)
    subject = switch and (switch[1] or switch[2]).lower()
    is_newer = written_by is not None and written_by.release[:2] > fields.NEWEST_PEFT
    if field.endswith("_layout"):  # the order of a tensor's rows or columns, which no shape shows
        raise _unknown(field)
    method = str(values.get("peft_type", "LORA")).upper()
    if is_newer and (defaults := _installed_defaults(written_by, method)) is not None:
        if field in defaults and values[field] != defaults[field]:
            raise _unknown(field)
        is_newer = False  # PEFT has been asked
    if not subject or _TRAINING.fullmatch(subject):
        findings.note("ignored config fields that PEFT does not define", field)
    elif is_newer or _VARIANT.search(subject):
        raise _unknown(field)
    else:
        findings.warnings.append(
            f"its config sets {printable(field)}, which is ignored, as PEFT ignores it. "
            "If it was trained with a changed PEFT, serve it merged"
        )


def _unknown(field: str) -> AdapterRefused:
    cause = f"it sets {printable(field)}, which this version of vllm-lora-compat does not know"
    remedy = "Upgrade vllm-lora-compat, or remove the field if it has no effect on inference."
    return AdapterRefused(Code.UNSUPPORTED_METHOD, cause, remedy)


@functools.lru_cache(maxsize=8)
def _installed_defaults(written_by: Version, method: str) -> dict[str, object] | None:
    """None unless a PEFT is installed that is as new."""
    try:
        if Version(metadata.version("peft")).release[:2] < written_by.release[:2]:
            return None
        from peft import PEFT_TYPE_TO_CONFIG_MAPPING
    except ImportError:
        return None
    defined = dataclasses.fields(PEFT_TYPE_TO_CONFIG_MAPPING[method])  # type: ignore[index]
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in defined
    }
