"""Reserves room and builds the slot layers, as the engine wraps the model at start-up."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.engine import aliases, declare, engine_head, native, package, reading, rebasing, state
from vllm_lora_compat.engine.base_weights import EngineWeights, served_model
from vllm_lora_compat.engine.deployment import Deployment, deployment_of
from vllm_lora_compat.engine.describe import LiveModel, describe
from vllm_lora_compat.engine.holders import ORDER, Builder, unsupported
from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.plan.description import Kind, Region, ServedModel
from vllm_lora_compat.plan.planner import Needs, make_plan
from vllm_lora_compat.plan.room import RANKS, Room, largest, raised_rank, reserved
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

_ENGINE_HEAD_LIMIT = 258_048  # above this many tokens, the engine's own head layer stops start-up
# What reading a layer of an unforeseen make raises. It must not stop an engine that stock vLLM starts.
_UNUSUAL_MODEL = (AttributeError, LookupError, TypeError)
_NOT_A_TARGET = AdapterRefused(
    Code.UNSUPPORTED_LAYER,
    "is not a LoRA target here",
    f"Add it to --lora-target-modules, or set {settings.MODE}=partial to serve the rest.",
)


def create_lora_modules(original: Function) -> Function:
    def create(manager: Any) -> Any:
        config = manager.lora_config
        deployment = deployment_of(config)
        declared = manager.packed_modules_mapping
        try:
            fused = declare.declare_fused(manager)
            live = describe(manager, deployment)
            weights = EngineWeights(live, deployment)
            declare.check_declared(live, weights, fused)
        except _UNUSUAL_MODEL:
            if settings.required() or deployment.vocabulary > deployment.base_vocabulary:
                raise
            logger.exception("vllm-lora-compat is off for this model, and adapters load as on stock vLLM.")
            manager.packed_modules_mapping = declared
            return original(manager)
        served = served_model(live, weights, deployment)
        ranks = native.allowed_ranks(config, RANKS)
        rank = config.max_lora_rank
        needs = needs_of(deployment, served, config, ranks)
        if config.max_lora_rank > rank:
            logger.info("Raised --max-lora-rank to %d to fit the start-up adapters.", config.max_lora_rank)
        mask = None
        if manager.vocab_size > live.description.vocabulary and (head := live.description.table(Kind.HEAD)):
            needs[mask := (head.name, Feature.VOCABULARY)] = 1  # the base model must not emit added tokens
        has_label_limit = bool(getattr(config, "max_lora_cls_labels", None))
        _prepare_engine_heads(live, needs)
        with _hiding_unwrappable(live):
            result = original(manager)
        wanted, is_closed = {host for host, _ in needs}, deployment.samples and not deployment.reservations
        aliases.unify(live, deployment, lambda host: host in wanted or not is_closed)
        room = Room(rank=config.max_lora_rank, allowed_ranks=ranks, has_label_limit=has_label_limit)
        made = state.ModelState(served, live.routing, room, native.native_layers(live, deployment))
        made.engine_heads = engine_head.prepare(manager)
        _reserve(made, live, deployment, needs)
        live.modules.clear()  # or a layer that a platform swaps out later would stay in memory
        if mask and mask in room.obstacles:
            raise room.obstacles[mask]
        setattr(manager, state.ATTRIBUTE, made)
        rebasing.watch_model(manager)
        return result

    return create


def needs_of(deployment: Deployment, served: ServedModel, config: Any, ranks: tuple[int, ...]) -> Needs:
    """Also raises the rank in the engine's LoRA `config`, where it may."""
    sampled = largest(_sample_needs(deployment, served))
    if deployment.may_raise_rank:
        config.max_lora_rank = raised_rank(config.max_lora_rank, sampled, ranks)
    return largest([sampled, reserved(deployment.reservations, served.description, config.max_lora_rank)])


@contextmanager
def _hiding_unwrappable(live: LiveModel) -> Iterator[None]:
    """Old releases stop at a layer that they cannot wrap, if its name ends like one that they can."""
    manager = live.manager
    hidden = {
        live.engine_path(path)
        for host in live.description.hosts.values()
        if host.kind is Kind.LINEAR and (host.region is Region.POOLER or not _can_wrap(live, host.name))
        for path in live.paths[host.name]
    }
    is_target = manager._match_target_modules
    manager._match_target_modules = lambda name, *more: name not in hidden and is_target(name, *more)
    try:
        yield
    finally:
        del manager._match_target_modules


def _can_wrap(live: LiveModel, host: str) -> bool:
    module, manager = live.modules[host], live.manager
    if package.inherits(module, "LinearBase", "Linear"):
        return True
    members = manager.packed_modules_mapping.get(host.rpartition(".")[2], [])
    question = {
        "lora_config": manager.lora_config,
        "packed_modules_list": members,
        "model_config": live.model.config,
    }
    classes = package.find(".lora.utils:_all_lora_classes")  # to which a platform may have added its own
    return classes is None or any(cls.can_replace_layer(source_layer=module, **question) for cls in classes)


def _is_target(live: LiveModel, host: str) -> bool:
    matches = live.manager._match_target_modules
    module = [live.modules[host]] if "module" in inspect.signature(matches).parameters else []
    return bool(matches(live.engine_path(host), *module))


def _sample_needs(deployment: Deployment, served: ServedModel) -> Iterator[Needs]:
    for path in deployment.samples:
        findings = Findings()
        try:
            yield make_plan(reading.read_path(path, path, findings), served, findings).needs()
            refusal = findings.refusal()
        except AdapterRefused as error:
            refusal = error
        if refusal:
            logger.warning("No room can be made for all of %s: %s.", path, refusal.cause)


def _prepare_engine_heads(live: LiveModel, needs: Needs) -> None:
    manager, config = live.manager, live.manager.lora_config
    # The engine's linear layers index by token, and would read past the end of pooled rows.
    hosts = live.description.hosts.values()
    unwanted = {host.name.rpartition(".")[2] for host in hosts if host.region is Region.POOLER}
    unwanted -= {host.name.rpartition(".")[2] for host in hosts if host.region is not Region.POOLER}
    unwanted -= set(getattr(manager, "supported_modules_to_save", ()))
    if manager.vocab_size > _ENGINE_HEAD_LIMIT:
        unwanted.add("lm_head")
    manager.supported_lora_modules = [n for n in manager.supported_lora_modules if n not in unwanted]
    for host in (host for host in hosts if host.kind is Kind.CLASSIFIER):
        key = (host.name, Feature.WEIGHT)
        if chosen := getattr(config, "max_lora_cls_labels", None):
            needs[key] = chosen
        elif key in needs and host.region is not Region.POOLER:
            config.max_lora_cls_labels = needs[key] = max(needs[key], host.shape[0])


def _reserve(made: state.ModelState, live: LiveModel, deployment: Deployment, needs: Needs) -> None:
    room, builder, manager = made.room, Builder(live, deployment), live.manager
    room.sizes = {(host, Feature.LOW_RANK): layer.rank for host, layer in made.native.items()}
    has_targets = bool(getattr(manager.lora_config, "target_modules", None))
    for host in live.description.hosts.values():
        if host.obstacle or not host.is_local:
            continue
        low_rank = (host.name, Feature.LOW_RANK)
        if has_targets and not _is_target(live, host.name):
            room.obstacles[low_rank] = _NOT_A_TARGET
        elif host.kind is Kind.EXPERTS or deployment.absorbs(host.name):
            needs.setdefault(low_rank, 1)  # without an engine layer, no reservation would help
        for feature in ORDER:
            key = (host.name, feature)
            if key not in needs or key in room.sizes or key in room.obstacles:
                continue
            size = min(needs[key], room.rank) if feature is Feature.LOW_RANK else needs[key]
            try:
                made.holders[key] = builder.build(host, feature, size)
                room.sizes[key] = size
            except AdapterRefused as obstacle:
                room.obstacles[key] = obstacle
            except _UNUSUAL_MODEL as error:
                logger.exception("No slot layer could be built for %s.", host.name)
                room.obstacles[key] = unsupported(f"no slot layer could be built for it ({printable(error)})")
    layers: list[Any] = [holder.layer for holder in made.holders.values()]
    size = sum(buffer.nbytes for layer in layers if hasattr(layer, "buffers") for buffer in layer.buffers())
    logger.info("Reserved %.1f MiB of device memory for %d slot layers.", size / 2**20, len(layers))
