"""Where a worker gets the base model's weights and tokenizer from."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat import package, symbols
from vllm_lora_compat.engine.model.describe import LiveModel
from vllm_lora_compat.engine.model.shards import shard_of
from vllm_lora_compat.engine.shared.deployment import Deployment
from vllm_lora_compat.engine.shared.obstacles import unsupported
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.plan.checkpoint import Checkpoint, unreadable
from vllm_lora_compat.plan.description import Host, Kind, Parameter, ServedModel, Site
from vllm_lora_compat.plan.row_order import order_of
from vllm_lora_compat.refusal import AdapterRefused, Code

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelConfig

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SAMPLE = 24  # rows, spread over the weight, that must equal the checkpoint's for it to count as unchanged


class EngineWeights:
    """The checkpoint's, or else the live ones, where this worker holds them whole and unquantised."""

    def __init__(self, live: LiveModel) -> None:
        self._live, self._deployment = live, live.deployment
        self.checkpoint = Checkpoint(lambda: checkpoint_folder(live.deployment), live.description)
        self._orders: dict[tuple[str, tuple[int, ...]], Tensor | AdapterRefused | None] = {}
        self._lossless: set[tuple[str, tuple[int, ...]]] = set()  # the engine did not round these

    def follow(self, model_config: ModelConfig | None) -> None:
        """After a reload: from the checkpoint that `model_config` names, or from none."""
        source = replace(self._deployment, checkpoint="")
        if model_config and self._deployment.checkpoint:
            source.checkpoint = model_config.model
            source.checkpoint_options = {**source.checkpoint_options, "revision": model_config.revision}
        self.checkpoint = Checkpoint(lambda: checkpoint_folder(source), self._live.description)
        self._lossless.clear()

    def read(self, site: Site, parameter: Parameter) -> Tensor:
        """In the engine's order."""
        try:
            tensor = self.checkpoint.read(site, parameter)
        except AdapterRefused:
            host = site.host
            weight = self.live_tensor(host, "weight")
            live = self.live_tensor(host, parameter)
            if live is None or weight is None or weight.shape[1:] != host.shape[1:] or site.rows is None:
                raise
            if host.kind in (Kind.EMBEDDING, Kind.HEAD) and len(weight) >= host.shape[0]:
                return live[: self._live.description.vocabulary if host.is_token_table else site.rows].cpu()
            if len(weight) != host.shape[0]:
                raise
            return live[site.start : site.start + site.rows].cpu()
        order = self.row_order(site) if site.host.kind is Kind.LINEAR else None
        return tensor if order is None or torch.equal(order, torch.arange(len(order))) else tensor[order]

    def row_order(self, site: Site) -> Tensor | None:
        """Measured on one layer for all that are like it."""
        key = _kind_of(site)
        if key not in self._orders:
            try:
                self._orders[key] = self._measure_order(site)
            except AdapterRefused as refusal:
                self._orders[key] = None if refusal.code is Code.BASE_UNREADABLE else refusal.copy()
        if isinstance(found := self._orders[key], AdapterRefused):
            raise found.copy()
        return found

    def _measure_order(self, site: Site) -> Tensor | None:
        host, order = site.host, torch.arange(site.shape[0])
        weight = self.live_tensor(host, "weight")
        if weight is None or is_in_head(host.name):  # which the checkpoint may not have
            return None
        shard = shard_of(self._live.weight_owner(host)) if host.kind is Kind.LINEAR else None
        held = (shard.held if shard else order) - site.start
        columns = (..., shard.inputs if shard else slice(None))
        places = ((held >= 0) & (held < len(order))).nonzero().flatten()
        if len(weight) != len(held) or not len(places):
            return None
        sample = places[torch.linspace(0, len(places) - 1, _SAMPLE).long()]
        saved = self.checkpoint.some_rows(site, held[sample].tolist())
        if saved is None or saved[columns].shape != weight[sample].shape:
            return None
        if weight.dtype in (saved.dtype, torch.float32):
            self._lossless.add(_kind_of(site))
        if torch.equal(saved[columns].to(weight.dtype), weight[sample].cpu()):
            return order
        whole = self.checkpoint.read(site, "weight")[columns].to(weight.dtype)
        if (found := order_of(weight[places].cpu(), whole, held[places])) is None:
            return None
        if shard and len(shard.outputs) > len(shard.held):
            raise unsupported("the engine reorders this layer's rows, and gathers them from its workers")
        order[held[places]] = found
        return order

    def live_weight(self, site: Site) -> Tensor | None:
        weight = self.live_tensor(site.host, "weight") if site.host.kind is Kind.LINEAR else None
        if weight is None or weight.shape != site.host.shape or weight.device.type not in ("cpu", "cuda"):
            return None
        is_same = self.row_order(site) is not None and _kind_of(site) in self._lossless
        return weight[site.start : site.start + site.shape[0]] if is_same or not self.module_names() else None

    def are_tied(self) -> bool:
        """Whether the trainer's embedding and head were one weight. The engine rewrites the config's flag."""
        model = self._live.description
        tables = [host for kind in (Kind.EMBEDDING, Kind.HEAD) if (host := model.table(kind))]
        live = [tensor for host in tables if (tensor := self.live_tensor(host, "weight")) is not None]
        if len(live) == 2 and live[0].data_ptr() == live[1].data_ptr() != 0:
            return True
        if model.is_tied or not self._deployment.was_untied or len(tables) < 2:
            return model.is_tied
        try:
            return torch.equal(*(self.checkpoint.read(model.sites[host.name], "weight") for host in tables))
        except AdapterRefused:
            return False

    def module_names(self) -> list[str]:
        try:
            return self.checkpoint.module_names()
        except AdapterRefused:
            return []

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


def _kind_of(site: Site) -> tuple[str, tuple[int, ...]]:
    return re.sub(r"\.\d+\.", ".", site.name), site.shape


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
    return ServedModel(
        live.description,
        weights,
        tokens,
        has_own,
        row_order=weights.row_order,
        live_weight=weights.live_weight,
    )


def checkpoint_folder(deployment: Deployment) -> Path:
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
