"""Where a worker gets the base model's weights and tokenizer from."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.deployment import commit_of
from vllm_lora_compat.engine.worker.model.base_files import files_of
from vllm_lora_compat.engine.worker.model.describe import LiveModel
from vllm_lora_compat.engine.worker.model.obstacles import unsupported
from vllm_lora_compat.engine.worker.model.offloading import own_values
from vllm_lora_compat.engine.worker.model.shards import shard_of
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.plan.base_weights.checkpoint import Checkpoint, ReadFailed, unreadable
from vllm_lora_compat.plan.base_weights.pieces import Piece
from vllm_lora_compat.plan.base_weights.row_order import order_of
from vllm_lora_compat.plan.description import Host, Kind, Parameter, ServedModel, Site
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelConfig

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SAMPLE = 24  # rows, spread over the weight, that must equal the checkpoint's for it to count as unchanged


class EngineWeights:
    """The checkpoint's, or else the live ones, where they are not quantised."""

    def __init__(self, live: LiveModel) -> None:
        self._live, self._deployment = live, live.deployment
        self.checkpoint = Checkpoint(files_of(live.deployment), live.description)
        self.is_asleep = False
        self._orders: dict[Hashable, Tensor | AdapterRefused | None] = {}
        self._lossless: set[Hashable] = set()  # the engine did not round these
        self._unread: set[Hashable] = set()  # a read failed as these were measured

    def follow(self, model_config: ModelConfig | None) -> None:
        """After a reload: from the checkpoint that `model_config` names, or from none."""
        source = replace(self._deployment, checkpoint="")
        if model_config and self._deployment.checkpoint:
            source.checkpoint = model_config.model
            source.checkpoint_options = {**source.checkpoint_options, "revision": commit_of(model_config)}
        self.checkpoint = Checkpoint(files_of(source), self._live.description)
        self._lossless.clear()
        if not source.checkpoint:  # so there is nothing left to measure them against
            gone = unreadable("they were replaced before this layer could be compared with the files")
            self._orders |= dict.fromkeys(self._unread - self._orders.keys(), gone)

    def read(self, site: Site, parameter: Parameter) -> Tensor:
        """In the engine's order."""
        try:
            tensor = self.checkpoint.read(site, parameter)
        except AdapterRefused:
            if self.is_asleep:
                raise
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
            if self.is_asleep and self.module_names() and site.host.is_local:
                raise unreadable("the engine is asleep, and has to be woken first")
            try:
                self._orders[key] = self._measure_order(site)
            except ReadFailed:
                self._unread.add(key)
                raise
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

    def live_piece(self, site: Site, parameter: Parameter) -> Piece | None:
        host = site.host
        if self._deployment.workers == 1 or self.module_names() or site.rows is None:
            return None
        weight, live = self.live_tensor(host, "weight"), self.live_tensor(host, parameter)
        if weight is None or live is None:
            return None
        layer, columns = self._live.weight_owner(host), torch.arange(host.shape[-1])
        if host.kind is Kind.LINEAR and weight.shape != host.shape:
            shard, rows = shard_of(layer), site.rows
            held, columns = shard.held - site.start, columns[shard.inputs]
        elif (ranges := symbols.TABLE_SHARD.of(layer)) and len(weight) < host.shape[0]:
            rows = self._live.description.vocabulary if host.is_token_table else site.rows
            held = torch.arange(ranges.org_vocab_start_index, ranges.org_vocab_end_index)
            weight = weight[: len(held)]
        else:
            return None
        if weight.shape != (len(held), len(columns)):
            return None
        inside = slice(int((held < 0).sum()), int((held < rows).sum()))
        if parameter == "bias":
            return Piece(live[inside, None], held[inside], torch.arange(1), (rows, 1))
        return Piece(weight[inside], held[inside], columns, (rows, host.shape[1]))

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
        except ReadFailed as failure:
            for host in tables:  # a change to one may have to reach the other
                host.obstacle = unread_at_start_up(failure)
        except AdapterRefused:
            pass
        return False

    def module_names(self) -> Collection[str]:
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
        tensor = own_values(tensor) if isinstance(tensor, Tensor) else None
        if tensor is None or tensor.dtype not in _PLAIN_DTYPES or tensor.is_meta:
            return None
        return tensor.detach() if parameter == "bias" or tensor.ndim == len(host.shape) else None


def unread_at_start_up(failure: ReadFailed) -> AdapterRefused:
    return AdapterRefused(failure.code, f"{failure.cause} at start-up", "Restart once the files can be read.")


def _kind_of(site: Site) -> Hashable:
    return re.sub(r"\.\d+\.", ".", site.name), site.shape, site.host.is_local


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
            cause = f"it needs the served tokenizer, which a worker cannot read ({printable(error)})"
            remedy = "Put the tokenizer's files on every node, and load it again."
            raise AdapterRefused(Code.VOCABULARY, cause, remedy) from None

    has_own = deployment.reads_tokenizers or symbols.GET_LORA_TOKENIZER.exists()
    return ServedModel(
        live.description,
        weights,
        tokens,
        has_own,
        row_order=weights.row_order,
        live_weight=weights.live_weight,
        live_piece=weights.live_piece,
    )


def measure_orders(served: ServedModel) -> None:
    """At start-up. Later the files may be gone, and the weights asleep or moved by a trainer."""
    for site in served.description.sites.values():
        if site.host.kind in (Kind.LINEAR, Kind.NORM) and site.rows is not None and not site.host.obstacle:
            with contextlib.suppress(Exception):  # it comes up again for an adapter that needs this layer
                served.row_order(site)


def without_the_device(served: ServedModel) -> ServedModel:
    """For a load while the engine sleeps, when reading a live weight would stop it."""
    assert isinstance(served.base, EngineWeights)
    weights = copy.copy(served.base)
    weights.is_asleep = True
    return ServedModel(
        served.description,
        weights,
        served.tokens,
        served.reads_adapter_tokenizer,
        served.memo,
        weights.row_order,
    )
