"""Notices that the base model's weights were replaced, and drops what was derived from the old ones."""

import functools
import inspect
from typing import Any

from vllm_lora_compat.engine import admission, holding, state
from vllm_lora_compat.engine.inner_model import model_of
from vllm_lora_compat.engine.package import Function, logger


def watch_model(manager: Any) -> None:
    """Trainers call this method themselves, with weights that are in no checkpoint."""
    _after(model_of(manager), "load_weights", lambda *_, **__: _replaced(manager, None))


def load_lora_model(original: Function) -> Function:
    def load(runner: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(runner, *args, **kwargs)
        manager = runner.lora_manager._adapter_manager
        if state.state_of(manager):
            holding.shelf_of(runner.lora_manager)  # trainers hand adapters straight to the worker
            _watch_runner(runner, manager)
        return model

    return load


def _watch_runner(runner: Any, manager: Any) -> None:
    def reloaded(weights_iterator: Any = None, *_: Any, **__: Any) -> None:
        _replaced(manager, runner.model_config if weights_iterator is None else None)

    _after(runner, "reload_weights", reloaded)
    _after(runner, "on_target_weights_replaced", lambda: _replaced(manager, None))


def _after(owner: Any, method: str, then: Function) -> None:
    if not (original := getattr(owner, method, None)):
        return

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then(*args, **kwargs)
        return result

    setattr(owner, method, call)


def _replaced(manager: Any, model_config: Any) -> None:
    """`model_config` names the checkpoint that the weights came from, if one did."""
    made = state.state_of(manager)
    assert made is not None
    made.weights_replaced(model_config)
    derived = holding.drop_derived(manager)
    admission.forget_all()
    if derived:
        logger.info("The base weights were replaced, so %d adapters will be loaded again.", derived)


def collective_rpc(original: Function) -> Function:
    """Any call to the workers may have replaced weights. Admitting an unchanged adapter again is cheap."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            admission.forget_all()

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await original(*args, **kwargs)
        finally:
            admission.forget_all()

    return call_async if inspect.iscoroutinefunction(original) else call
