"""Whether an adapter fits a server's room, and how much device memory its own room takes."""

import contextlib
import math
from pathlib import Path

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.adapter.saved import Adapter, read_folder
from vllm_lora_compat.cli.check.serving import Server
from vllm_lora_compat.cli.folders import adapter_folder
from vllm_lora_compat.engine import obstacles
from vllm_lora_compat.mappers.trainer_prefixes import clean_key
from vllm_lora_compat.plan.description import Host, Kind, ModelDescription, Region, ServedModel
from vllm_lora_compat.plan.planner import Needs, make_plan
from vllm_lora_compat.plan.room import (
    DEFAULT_RANK,
    NEED_TOWER_ROUTING,
    Room,
    largest,
    raised_rank,
    requested,
    reserved,
)
from vllm_lora_compat.refusal import AdapterRefused, Findings

_IN_TOWER = (Region.TOWER, Region.CONNECTOR)


def samples_of(server: Server, folder: Path, adapter: Adapter) -> list[Adapter]:
    """The adapters that this server makes room for at start-up."""
    paths = [*server.static_paths, *requested(settings.reserve(), server.is_closed)[1]]
    samples = []
    for other in map(adapter_folder, dict.fromkeys(paths)):
        with contextlib.suppress(AdapterRefused):  # another adapter's fault is not this one's
            samples.append(adapter if other.samefile(folder) else read_folder(other, clean_key, Findings()))
    return samples


def room_of(server: Server, samples: list[Adapter], served: ServedModel) -> Room:
    model, names = served.description, requested(settings.reserve(), server.is_closed)[0]
    sampled = largest(make_plan(sample, served, Findings()).needs() for sample in samples)
    rank = server.max_lora_rank
    if rank == DEFAULT_RANK:
        rank = raised_rank(rank, sampled)
    sizes = largest([sampled, reserved(names, model, rank)])
    sizes |= {key: min(size, rank) for key, size in sizes.items() if key[1] is Feature.LOW_RANK}
    towers_on = server.enable_tower_connector_lora or not NEED_TOWER_ROUTING.isdisjoint(names)
    towers_on = towers_on or any(model.hosts[host].region in _IN_TOWER for host, _ in sampled)
    for host in model.hosts.values():
        if host.region in _IN_TOWER and not towers_on:
            host.obstacle = host.obstacle or obstacles.TOWERS_OFF
        elif _is_engines_own(host):
            sizes[host.name, Feature.LOW_RANK] = rank
        elif host.kind is Kind.CLASSIFIER and server.max_lora_cls_labels:
            sizes[host.name, Feature.WEIGHT] = server.max_lora_cls_labels
    return Room(sizes, rank=rank, has_label_limit=bool(server.max_lora_cls_labels))


def _is_engines_own(host: Host) -> bool:
    return host.kind in (Kind.LINEAR, Kind.EXPERTS) and host.region is not Region.POOLER


def extra_bytes(needs: Needs, model: ModelDescription, element: int) -> int:
    """For each slot, beyond what vLLM's own LoRA layers take."""
    total = 0
    for (name, feature), size in needs.items():
        host = model.hosts[name]
        outputs = host.shape[-1] if host.kind is Kind.EMBEDDING else host.shape[0]
        if feature is Feature.LOW_RANK:
            total += 0 if _is_engines_own(host) else size * sum(host.shape)
        elif feature is Feature.SCALE_SHIFT or host.kind is Kind.NORM:
            total += 2 * outputs
        elif feature is not Feature.VOCABULARY:
            total += size * math.prod(host.shape[1:])
    return total * element
