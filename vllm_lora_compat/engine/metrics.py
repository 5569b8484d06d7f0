"""The plugin's series on the engine's own /metrics."""

import contextlib
from typing import Any

from vllm_lora_compat import __version__, settings
from vllm_lora_compat.engine import deployment, package
from vllm_lora_compat.engine.package import Function
from vllm_lora_compat.refusal import Code

SERVED, PARTIAL, REFUSED = "served", "partial", "refused"
_collectors: dict[str, Any] = {}


def stat_logger(original: Function) -> Function:
    """Ours are made after the engine's, since making those unregisters every series with its prefix."""

    def build(logger: Any, *args: Any, **kwargs: Any) -> None:
        original(logger, *args, **kwargs)
        if deployment.is_in_use():
            _register()

    return build


def _register() -> None:
    for collector in _collectors.values():
        with contextlib.suppress(KeyError):
            package.find("prometheus_client:REGISTRY").unregister(collector)
    prefix = f"{package.NAME}:lora_compat"
    info = _collectors["info"] = package.find("prometheus_client:Gauge")(
        f"{prefix}_info", "vllm-lora-compat is active.", ("version", "mode"), multiprocess_mode="max"
    )
    info.labels(__version__, settings.mode()).set(1)
    loads = _collectors["loads"] = package.find("prometheus_client:Counter")(
        f"{prefix}_adapter_loads", "Adapter loads, by outcome and refusal code.", ("outcome", "code")
    )
    for labels in ((SERVED, ""), (PARTIAL, ""), *((REFUSED, code.value) for code in Code)):
        loads.labels(*labels)  # so that rate() sees the first one


def count_load(outcome: str, code: str = "") -> None:
    if outcome and "loads" in _collectors:
        _collectors["loads"].labels(outcome, code).inc()
