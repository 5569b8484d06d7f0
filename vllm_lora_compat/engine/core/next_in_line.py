"""Loads, before a step, an adapter that it may need and the workers no longer hold.

That is one that had no room on disk, or that was derived from base weights which have since been replaced.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.compat.patching.journal import Journal
from vllm_lora_compat.engine.core.scheduling import failed, registry_of, requests_of
from vllm_lora_compat.engine.messages import FINISH
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCore, Executor, Request

_JOURNAL = "lora_compat_journal"  # on the core, so that it lives as long


def add_request(original: Function) -> Function:
    """A core binds its step as it starts, so that is wrapped on the instance, once it has an adapter."""

    def add(core: EngineCore, request: Request, *args: object, **kwargs: object) -> object:
        has_lora = request.lora_request and symbols.WHOLE_CONFIG.of(core.model_executor).lora_config
        if has_lora and not hasattr(core, _JOURNAL):
            this_process.worker_journals.add(journal := Journal())
            changes, step = journal.of("background-loads"), symbols.CORE_STEP
            changes.set(core, _JOURNAL, journal)
            changes.set(core, step.name_on(core), functools.partial(_step, core, step.of(core)))
        return original(core, request, *args, **kwargs)

    return add


def _step(core: EngineCore, usual: Function, *args: object, **kwargs: object) -> object:
    if lost := _load_next(core):
        return failed(core, lost), False  # as a step that did not run the model
    return usual(*args, **kwargs)


def _load_next(core: EngineCore) -> list[Request]:
    """Returns the requests whose adapter cannot be had."""
    registry = registry_of(core)
    assert registry is not None
    for engine_id in registry.missing_soon():
        waiting = requests_of(core, engine_id)
        try:
            registry.read_again(engine_id, waiting[0].lora_request)
        except AdapterRefused as refusal:
            logger.error("%d waiting requests failed: %s", len(waiting), refusal)
            return waiting
    return []


def sleep(original: Function) -> Function:
    """A load may be reading the weights that are about to leave the device."""

    def run(executor: Executor, *args: object, **kwargs: object) -> object:
        if symbols.WHOLE_CONFIG.of(executor).lora_config:
            executor.collective_rpc(FINISH)
        return original(executor, *args, **kwargs)

    return run
