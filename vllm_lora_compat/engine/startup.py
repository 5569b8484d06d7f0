"""Reads the start-up adapters in the front end, and settles what the workers cannot change later."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from vllm_lora_compat import __version__, settings
from vllm_lora_compat.adapter.saved import Adapter
from vllm_lora_compat.engine import growth, late_start, package, reading
from vllm_lora_compat.engine.deployment import Deployment, is_attached
from vllm_lora_compat.engine.gate import Decision
from vllm_lora_compat.engine.package import Function, logger
from vllm_lora_compat.mappers.towers import is_in_tower
from vllm_lora_compat.plan.room import DEFAULT_RANK, NEED_TOWER_ROUTING, RESERVATIONS, requested
from vllm_lora_compat.plan.vocabulary import table_length
from vllm_lora_compat.refusal import AdapterRefused, Findings

_STATIC = "_lora_compat_static"
_decision = Decision()


def on_activation(decision: Decision) -> None:
    global _decision
    _decision = decision
    # From 0.6.3 to 0.7 the plugin is loaded inside the very call that it needs to see.
    if building := late_start.under_construction("__post_init__", "EngineArgs"):
        for names in late_start.callers("from_cli_args"):
            _keep_static(building["self"], names.get("args"))
    # Before that, it is loaded once the config is complete.
    elif names := late_start.under_construction("__init__", "LLMEngine", "AphroditeEngine") or {}:
        _catch_up(SimpleNamespace(**names))


def _catch_up(config: Any) -> None:
    lora_config = getattr(config, "lora_config", None)
    if lora_config is None or is_attached(lora_config):
        return
    mode, static = settings.mode(), late_start.adapters_on_command_line()
    deployment = _requested(static)
    deployment.may_raise_rank = lora_config.max_lora_rank == DEFAULT_RANK
    _finish(config, deployment.read_config(config), _survey(deployment, static)[1])
    _announce(deployment, mode)


def from_cli_args(original: Function) -> Function:
    def build(cls: type, args: Any) -> Any:
        engine_args = original(cls, args)
        _keep_static(engine_args, args)
        return engine_args

    return build


def _keep_static(engine_args: Any, args: Any) -> None:
    modules = getattr(args, "lora_modules", None) or ()
    setattr(engine_args, _STATIC, [module.path for module in modules if hasattr(module, "path")])


def create_engine_config(original: Function) -> Function:
    def create(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.enable_lora:
            return original(self, *args, **kwargs)
        mode = settings.mode()
        static = list(dict.fromkeys(getattr(self, _STATIC, [])))
        deployment = _requested(static)
        deployment.samples += (getattr(self, "default_mm_loras", None) or {}).values()
        deployment.may_raise_rank = self.max_lora_rank == type(self).max_lora_rank
        wants_tower, tokens = _survey(deployment, static)
        if not settings.is_audit():
            _raise_flags(self, wants_tower)
        config = original(self, *args, **kwargs)
        _finish(config, deployment.read_config(config), tokens)
        _announce(deployment, mode)
        return config

    return create


def _raise_flags(engine_args: Any, wants_tower: bool) -> None:
    if wants_tower and getattr(engine_args, "enable_tower_connector_lora", True) is False:
        engine_args.enable_tower_connector_lora = True
        logger.info("Switched on --enable-tower-connector-lora for the start-up adapters.")
    named = len(getattr(engine_args, _STATIC, []))
    if not engine_args.max_cpu_loras and named > engine_args.max_loras:
        engine_args.max_cpu_loras = named
        logger.info("Raised --max-cpu-loras to %d to hold the start-up adapters.", named)


@contextmanager
def _one_thread() -> Iterator[None]:
    """The engine may fork next, and a child hangs on an OpenMP pool that its parent has started."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _requested(static: list[str]) -> Deployment:
    settings.host_bytes()  # a bad value stops start-up, not each load
    is_closed = bool(static) and not settings.is_on(f"{package.NAME.upper()}_ALLOW_RUNTIME_LORA_UPDATING")
    names, paths = requested(settings.reserve(), is_closed)
    return Deployment(names, list(dict.fromkeys([*static, *paths])))


@_one_thread()
def _survey(deployment: Deployment, static: list[str]) -> tuple[bool, int]:
    """Whether any sample changes a tower, and the longest table among them."""
    wants_tower, tokens = not NEED_TOWER_ROUTING.isdisjoint(deployment.reservations), 0
    for path in deployment.samples:
        try:
            adapter = reading.read_path(path, path, Findings())
        except AdapterRefused as refusal:
            if path in settings.reserve() and path not in static:
                known = ", ".join([*RESERVATIONS, "none"])
                raise ValueError(
                    f"{settings.RESERVE} lists {path!r}, which is not one of {known}, "
                    f"and not a sound adapter: {refusal.cause}."
                ) from None
            continue  # it is refused when it loads
        wants_tower |= _changes_tower(adapter)
        tokens = max(tokens, table_length(adapter))
    return wants_tower, tokens


def _changes_tower(adapter: Adapter) -> bool:
    def is_untrained(module: Any) -> bool:
        others = (module.weight, module.bias, module.magnitude, module.b_bias)
        return module.b is not None and all(other is None for other in others) and not module.b.any()

    return any(is_in_tower(module.name) and not is_untrained(module) for module in adapter.modules)


def _finish(config: Any, deployment: Deployment, tokens: int) -> None:
    # A draft model would keep the base's vocabulary, so the adapter is refused when it loads.
    may_grow = not (deployment.has_drafter or deployment.shards_sampling or settings.is_audit())
    if may_grow and tokens > deployment.base_vocabulary:
        growth.grow(config.model_config, tokens)
        deployment.vocabulary = tokens
        logger.info(
            "Raised the vocabulary from %d to %d for added tokens.", deployment.base_vocabulary, tokens
        )
    deployment.attach(config.lora_config)


def _announce(deployment: Deployment, mode: str) -> None:
    room = [
        *deployment.reservations,
        *([f"{len(deployment.samples)} start-up adapters"] * bool(deployment.samples)),
    ]
    logger.info(
        "vllm-lora-compat %s is active on %s %s in %s mode. Patches: %s. Room for: %s.",
        __version__,
        package.title(),
        package.version(),
        mode,
        ", ".join(patch.name for patch in _decision.chosen),
        ", ".join(room) or "plain LoRA",
    )
    if _decision.warning:
        logger.warning("Version %s. Check an adapter against PEFT before relying on it.", _decision.warning)
