"""Loads, before a step, an adapter that it may need and the workers no longer hold.

That is one that was parked, or that was derived from base weights which have since been replaced.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.compat.patching.journal import Journal
from vllm_lora_compat.engine.core.scheduling import failed, unfinished_in, workers_of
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
    ledger = this_process.verdicts_of(core).ledger
    if ledger.unready == set():
        return []
    workers = workers_of(core)
    line = workers.line()
    if ledger.unready is None or ledger.unready.isdisjoint(line):
        workers.settle()
    for lora_id in list(line)[: 2 * workers.slots]:
        if lora_id not in (ledger.unready or ()):
            continue
        adapter = ledger.current(line[lora_id])
        try:
            workers.load(adapter, reading.ticket_for(adapter), waits=True)
        except AdapterRefused as refusal:
            unfinished = unfinished_in(core)
            lost = [
                each for each in unfinished if each.lora_request and each.lora_request.lora_int_id == lora_id
            ]
            logger.error("%d waiting requests failed: %s", len(lost), refusal)
            return lost
    return []


def sleep(original: Function) -> Function:
    """A load may be reading the weights that are about to leave the device."""

    def run(executor: Executor, *args: object, **kwargs: object) -> object:
        if symbols.WHOLE_CONFIG.of(executor).lora_config:
            executor.collective_rpc(FINISH)
        return original(executor, *args, **kwargs)

    return run
