"""Audit mode: the engine loads adapters as it always has, and the log says what the plugin would do."""

import copy
from dataclasses import dataclass
from typing import Any

from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.engine import declare, native, package, reading, reserving
from vllm_lora_compat.engine.base_weights import EngineWeights, served_model
from vllm_lora_compat.engine.deployment import deployment_of
from vllm_lora_compat.engine.describe import describe
from vllm_lora_compat.engine.foreign import strays
from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.plan.description import Kind, ServedModel
from vllm_lora_compat.plan.planner import make_plan
from vllm_lora_compat.plan.room import RANKS, Room, fit_to_room
from vllm_lora_compat.refusal import AdapterRefused, Findings, list_names, printable

_ATTRIBUTE = "lora_compat_audit"


@dataclass
class _Audit:
    served: ServedModel
    room: Room  # that exact mode would have reserved


def create_lora_modules(original: Function) -> Function:
    def create(manager: Any) -> Any:
        declared = manager.packed_modules_mapping
        try:
            setattr(manager, _ATTRIBUTE, _prepare(manager))
        except Exception:  # an audit must never change what the engine does
            logger.exception("vllm-lora-compat cannot read this model, and will audit nothing.")
        manager.packed_modules_mapping = declared
        return original(manager)

    return create


def _prepare(manager: Any) -> _Audit:
    config, deployment = copy.copy(manager.lora_config), deployment_of(manager.lora_config)
    declare.declare_fused(manager)
    live = describe(manager, deployment)
    live.modules.clear()
    served = served_model(live, EngineWeights(live, deployment), deployment)
    ranks = native.allowed_ranks(config, RANKS)
    needs = reserving.needs_of(deployment, served, config, ranks)
    hosts = [host for host in live.description.hosts.values() if host.kind in (Kind.LINEAR, Kind.EXPERTS)]
    low_rank = {(host.name, Feature.LOW_RANK): config.max_lora_rank for host in hosts if not host.obstacle}
    return _Audit(served, Room(needs | low_rank, rank=config.max_lora_rank, allowed_ranks=ranks))


def load_adapter(original: Function) -> Function:
    def load(worker_manager: Any, lora_request: Any) -> Any:
        manager = worker_manager._adapter_manager
        audit = getattr(manager, _ATTRIBUTE, None)
        if audit is None or package.find(".distributed:get_tensor_model_parallel_rank")() != 0:
            return original(worker_manager, lora_request)
        subject = f"Audit of adapter '{printable(lora_request.lora_name)}':"
        logger.info("%s exact mode would %s", subject, _verdict(audit, lora_request))
        try:
            lora = original(worker_manager, lora_request)
        except Exception:
            logger.warning("%s %s's own loader refuses it.", subject, package.title())
            raise
        if dropped := [name for name in strays(manager, lora) if not _is_elsewhere(audit, name)]:
            logger.warning("%s %s has no layer named %s.", subject, package.title(), list_names(dropped))
        return lora

    return load


def _is_elsewhere(audit: _Audit, name: str) -> bool:
    return any(f"{name}.".startswith(f"{absent}.") for absent in audit.served.description.absent)


def _verdict(audit: _Audit, request: Any) -> str:
    findings = Findings()
    try:
        plan = make_plan(reading.read_request(request, findings), audit.served, findings)
        fit_to_room(plan, audit.served.description, audit.room, findings)
        if refusal := findings.refusal():
            raise refusal
    except AdapterRefused as refusal:
        return f"refuse it with {refusal.code.value}: {refusal.cause}. {refusal.remedy}"
    except Exception as error:  # as above
        return f"fail to load it, with {printable(repr(error))}."
    notes = "".join(f"; {note}" for note in findings.notes)
    return f"apply {plan.summary(audit.served.description)}{notes}."
