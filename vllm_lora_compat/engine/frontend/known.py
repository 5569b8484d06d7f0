"""The adapters that a front end need not ask the core about, as of the core's last answer."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm_lora_compat.adapter import mixes
from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.deployment import deployment_of
from vllm_lora_compat.engine.messages import AdapterInfo
from vllm_lora_compat.engine.process import this_process

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import InputProcessor, LoRARequest


class KnownAdapters:
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[str, AdapterInfo]] = {}  # each only for the path that was asked about

    def get(self, request: LoRARequest) -> AdapterInfo | None:
        path, info = self._by_id.get(request.lora_int_id, ("", None))
        return info if path == reading.path_of(request) else None

    def needs_admission(self, request: LoRARequest) -> bool:
        """The core drops a mix when it likes, and keeps one for a request that it has admitted."""
        is_always = symbols.LOAD_INPLACE.of(request) or mixes.is_mix(reading.path_of(request))
        return bool(is_always) or self.get(request) is None

    def record(self, request: LoRARequest, info: AdapterInfo) -> None:
        self._by_id[request.lora_int_id] = (reading.path_of(request), info)

    def forget(self, lora_id: int) -> None:
        self._by_id.pop(lora_id, None)

    def keep_only(self, lora_ids: Collection[int]) -> None:
        self._by_id = {lora_id: self._by_id[lora_id] for lora_id in lora_ids if lora_id in self._by_id}

    def workers_changed(self) -> None:
        self._by_id = {}


def known_to(processor: InputProcessor) -> KnownAdapters:
    """By deployment, as some releases give one front end several processors."""
    assert processor.lora_config is not None
    return this_process.state_of(deployment_of(processor.lora_config), KnownAdapters)
