"""Notices that the base model's weights were replaced, and drops what was derived from the old ones."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.model.base_weights import EngineWeights
from vllm_lora_compat.engine.shared.process import this_process
from vllm_lora_compat.engine.worker.state import WorkerState
from vllm_lora_compat.plan.memo import Memo

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelConfig, ModelRunner


def watch_model(state: WorkerState) -> None:
    """Trainers call this method themselves, with weights that are in no checkpoint."""
    _after(state, state.layers.live.model, "load_weights", lambda *_, **__: _replaced(state, None))


def watch_runner(runner: ModelRunner, state: WorkerState) -> None:
    def reloaded(weights_iterator: object = None, *_: object, **__: object) -> None:
        _replaced(state, runner.model_config if weights_iterator is None else None)

    _after(state, runner, symbols.RELOAD_WEIGHTS.name_on(runner), reloaded)
    _after(state, runner, symbols.WEIGHTS_REPLACED.name_on(runner), lambda: _replaced(state, None))


def _after(state: WorkerState, owner: object, method: str, then: Function) -> None:
    if not (original := getattr(owner, method, None)):
        return

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        then(*args, **kwargs)
        return result

    state.journal.of("weight-updates").set(owner, method, call)


def _replaced(state: WorkerState, model_config: ModelConfig | None) -> None:
    """`model_config` names the checkpoint that the weights came from, if one did."""
    state.served.memo, state.base_version = Memo(), state.base_version + 1
    if isinstance(state.served.base, EngineWeights):
        state.served.base.follow(model_config)
    loras = {lora_id: entry.lora for lora_id, entry in state.shelf.entries.items()}
    loras |= state.manager.list_adapters()
    derived = [i for i, lora in loras.items() if (loaded := state.part_of(lora)) and loaded.uses_base]
    for lora_id in derived:
        state.shelf.entries.pop(lora_id, None)
        state.manager.remove_adapter(lora_id)
    this_process.forget_verdicts()
    if derived:
        logger.info("The base weights were replaced, so %d adapters will be loaded again.", len(derived))
