"""Keys the compile cache on the slot layers. A warm cache would otherwise bring back a graph without them."""

import hashlib
from typing import Any

from vllm_lora_compat import __version__
from vllm_lora_compat.engine.package import Function, config_of
from vllm_lora_compat.engine.state import state_of


class _Hashed(dict[str, Any]):
    def compute_hash(self) -> str:
        """0.8 calls this, whatever `additional_config` is."""
        return _digest(self)


def load_lora_model(original: Function) -> Function:
    def load(runner: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(runner, *args, **kwargs)
        made, config = state_of(getattr(model, "lora_manager", None)), config_of(runner)
        if made and isinstance(theirs := getattr(config, "additional_config", None) or {}, dict):
            layout = sorted((host, feature.name, size) for (host, feature), size in made.room.sizes.items())
            config.additional_config = _Hashed(
                theirs, lora_compat={"version": __version__, "layout": _digest(layout)}
            )
        return model

    return load


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
