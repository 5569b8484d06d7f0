"""A worker's start-up, as the engine wraps the model: room is reserved and the worker's state is made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_lora_compat import settings
from vllm_lora_compat.engine.attach import room, wrapping
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.patching.journal import Journal
from vllm_lora_compat.engine.shared.deployment import deployment_of
from vllm_lora_compat.engine.shared.process import this_process
from vllm_lora_compat.engine.worker import compile_cache, staging, weight_updates
from vllm_lora_compat.engine.worker.state import ATTRIBUTE, WorkerState, state_of
from vllm_lora_compat.plan import policy

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAConfig, LoRAModelManager, ModelRunner


def create_lora_modules(original: Function) -> Function:
    def create(manager: LoRAModelManager) -> object:
        deployment, declared = deployment_of(manager.lora_config), manager.packed_modules_mapping
        try:
            learnt = room.learn(manager, deployment)
        except room.UNUSUAL_MODEL:
            if settings.required() or deployment.is_grown:
                raise
            logger.exception("vllm-lora-compat is off for this model, and adapters load as on stock vLLM.")
            manager.packed_modules_mapping = declared
            return original(manager)
        allotment = room.allot(learnt)
        _raise_limits(manager.lora_config, allotment)
        wrapping.leave_out_heads(learnt.live)
        with wrapping.hiding_unwrappable(learnt.live):
            result = original(manager)
        _attach(learnt, allotment)
        return result

    return create


def _raise_limits(config: LoRAConfig, allotment: policy.Allotment) -> None:
    for path, refusal in allotment.unmet.items():
        logger.warning("No room can be made for all of %s: %s.", path, refusal.cause)
    if allotment.rank > config.max_lora_rank:
        config.max_lora_rank = allotment.rank  # type: ignore[assignment]
        logger.info("Raised --max-lora-rank to %d to fit the start-up adapters.", allotment.rank)
    if allotment.labels:
        config.max_lora_cls_labels = allotment.labels


def _attach(learnt: room.Learnt, allotment: policy.Allotment) -> None:
    live, journal = learnt.live, Journal()
    layers = room.find_layers(live, allotment, journal, live.routing.token_slots().indices.device)
    reserved = policy.make_room(allotment, live.description, layers)
    mebibytes = layers.device_bytes() / 2**20
    logger.info("Reserved %.1f MiB of device memory for %d slot layers.", mebibytes, len(layers.holders))
    live.modules.clear()  # or a layer that a platform swaps out later would stay in memory
    state = WorkerState(live.manager, learnt.served, layers, reserved, journal)
    journal.of("layers").set(live.manager, ATTRIBUTE, state)
    journal.of("layers").on_undo(state.unload_all)
    weight_updates.watch_model(state)
    this_process.worker_journals.add(journal)


def load_lora_model(original: Function) -> Function:
    """The current generation's runner, once its managers exist."""

    def load(runner: ModelRunner, *args: object, **kwargs: object) -> object:
        model = original(runner, *args, **kwargs)
        if state := state_of(runner.lora_manager._adapter_manager):
            compile_cache.mark(runner, state.room)
            staging.hold_adapters(runner.lora_manager, state)  # trainers hand adapters straight to the worker
            weight_updates.watch_runner(runner, state)
        return model

    return load
