"""Finds where vLLM's loader put the checkpoint's modules whose names no mapper explains, by their values."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.worker.model.base_weights import EngineWeights, Sample
from vllm_lora_compat.plan.base_weights.checkpoint import Reader
from vllm_lora_compat.plan.description import Kind, ModelDescription, TargetModule


def follow(model: ModelDescription, weights: EngineWeights) -> None:
    """At start-up, while the live weights are still the checkpoint's."""
    try:
        pairs = list(_pairs(model, weights))
    except Exception as error:  # no files, or a layer of an unforeseen make: such names are then refused
        logger.debug("The checkpoint cannot be compared with the model: %r", error)
        return
    # A weight that is there twice, on either side, does not show which module is meant.
    sources, places = Counter(source for source, _ in pairs), Counter(_place(target) for _, target in pairs)
    renamed = {
        source: target.name for source, target in pairs if sources[source] == places[_place(target)] == 1
    }
    if renamed:
        usual = model.engine_name
        model.engine_name = lambda name: renamed.get(name) or usual(name)
        weights.checkpoint.place_again()


def _pairs(model: ModelDescription, weights: EngineWeights) -> Iterator[tuple[str, TargetModule]]:
    if not (strays := weights.checkpoint.strays()):
        return
    index = _ByRow(strays)
    for target in {_place(target): target for target in reversed(model.targets.values())}.values():
        is_comparable = target.module.kind in (Kind.LINEAR, Kind.NORM) and target.rows is not None
        if is_comparable and not weights.checkpoint.holds(target) and (sample := weights.sample(target)):
            alike = index.starting_as(sample)
            yield from ((name, target) for name in alike if _is_source(strays[name], target, sample))


def _place(target: TargetModule) -> tuple[str, int, int | None]:
    """Equal for all names of one module."""
    return target.module.name, target.start, target.rows


class _ByRow:
    """Reads one row of each weight, so that the search grows with the layers and not with their square."""

    def __init__(self, strays: Mapping[str, Reader]) -> None:
        self._strays = strays
        self._names: dict[str, dict[bytes, list[str]]] = {}

    def starting_as(self, sample: Sample) -> list[str]:
        part = repr((sample.rows[0], sample.columns, sample.values.dtype))
        if part not in self._names:
            self._names[part] = defaultdict(list)
            for name, read in self._strays.items():
                if (row := _rows(read, sample.rows[:1])) is not None:
                    cut = row[..., sample.columns] if row.ndim > 1 else row
                    self._names[part][_key(cut.to(sample.values.dtype))].append(name)
        return self._names[part].get(_key(sample.values[:1]), [])


def _is_source(read: Reader, target: TargetModule, sample: Sample) -> bool:
    length, saved = target.shape[0], _rows(read, sample.rows)
    if saved is None or saved.shape[1:] != target.shape[1:]:
        return False
    is_as_long = _rows(read, [length - 1]) is not None and _rows(read, [length]) is None
    return is_as_long and torch.equal(saved[..., sample.columns].to(sample.values.dtype), sample.values)


def _rows(read: Reader, rows: list[int]) -> Tensor | None:
    try:
        return read(rows)
    except IndexError:
        return None


def _key(row: Tensor) -> bytes:
    return row.float().numpy().tobytes()
