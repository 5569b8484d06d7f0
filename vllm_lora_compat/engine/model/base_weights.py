"""Where a worker gets the base model's weights and tokenizer from."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat import package, symbols
from vllm_lora_compat.engine.model.describe import LiveModel
from vllm_lora_compat.engine.shared.deployment import Deployment
from vllm_lora_compat.plan.checkpoint import Checkpoint, unreadable
from vllm_lora_compat.plan.description import Host, Kind, Parameter, ServedModel, Site
from vllm_lora_compat.refusal import AdapterRefused

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelConfig

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class EngineWeights:
    """The checkpoint's, or else the live ones, where this worker holds them whole and unquantised."""

    def __init__(self, live: LiveModel) -> None:
        self._live, self._deployment = live, live.deployment
        self.checkpoint = Checkpoint(lambda: _checkpoint_folder(live.deployment), live.description)

    def follow(self, model_config: ModelConfig | None) -> None:
        """After a reload: from the checkpoint that `model_config` names, or from none."""
        source = replace(self._deployment, checkpoint="")
        if model_config and self._deployment.checkpoint:
            source.checkpoint = model_config.model
            source.checkpoint_options = {**source.checkpoint_options, "revision": model_config.revision}
        self.checkpoint = Checkpoint(lambda: _checkpoint_folder(source), self._live.description)

    def read(self, site: Site, parameter: Parameter) -> Tensor:
        try:
            return self.checkpoint.read(site, parameter)
        except AdapterRefused:
            host = site.host
            weight = self.live_tensor(host, "weight")
            tensor = self.live_tensor(host, parameter)
            if tensor is None or weight is None or weight.shape[1:] != host.shape[1:] or site.rows is None:
                raise
            if host.kind in (Kind.EMBEDDING, Kind.HEAD) and len(weight) >= host.shape[0]:
                return tensor[: self._live.description.vocabulary if host.is_token_table else site.rows].cpu()
            if len(weight) != host.shape[0]:
                raise
            return tensor[site.start : site.start + site.rows].cpu()

    def is_quantised(self, site: Site) -> bool:
        try:
            return self.checkpoint.is_quantised(site)
        except AdapterRefused:
            return self.live_tensor(site.host, "weight") is None

    def live_tensor(self, host: Host, parameter: Parameter) -> Tensor | None:
        tensor = getattr(self._live.weight_owner(host), parameter, None) if host.is_local else None
        if not isinstance(tensor, Tensor) or tensor.dtype not in _PLAIN_DTYPES or tensor.is_meta:
            return None
        return tensor.detach() if parameter == "bias" or tensor.ndim == len(host.shape) else None


def served_model(live: LiveModel, weights: EngineWeights) -> ServedModel:
    deployment = live.deployment

    @functools.cache
    def tokens() -> Mapping[str, int] | None:
        if not deployment.tokenizer:
            return None
        load = symbols.GET_TOKENIZER.get()
        try:
            return dict(load(deployment.tokenizer, **deployment.tokenizer_options).get_vocab())
        except Exception as error:  # a worker on another machine may not have the files
            package.logger.warning("The served tokenizer cannot be read on this worker: %r", error)
            return None

    has_own = symbols.GET_LORA_TOKENIZER.exists()
    return ServedModel(live.description, weights, tokens, reads_adapter_tokenizer=has_own)


def _checkpoint_folder(deployment: Deployment) -> Path:
    if not deployment.checkpoint:
        raise unreadable("this engine did not load them from files")
    if Path(deployment.checkpoint).exists():
        return Path(deployment.checkpoint)
    # Only the hub's cache is read. With --download-dir, the config is cached apart from the weights.
    from huggingface_hub import try_to_load_from_cache  # the engine brings it

    cached: package.Function = try_to_load_from_cache
    for name in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "config.json"):
        if isinstance(path := cached(deployment.checkpoint, name, **deployment.checkpoint_options), str):
            return Path(path).parent
    raise unreadable("they are not in a local folder or in the hub's cache")
