"""Finds the one module of the served model that a saved name means."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vllm_lora_compat.mappers import mappers_for
from vllm_lora_compat.plan.description import ModelDescription, Site
from vllm_lora_compat.refusal import AdapterRefused, Code, list_names

WRONG_BASE = "Check that the server runs the base model that the adapter was trained on."


@dataclass(frozen=True)
class Found:
    site: Site
    mapper: str = ""  # which of our mappers it took, if any


@dataclass(frozen=True)
class Absent:
    reason: str  # "" when another pipeline stage runs the module


class Resolver:
    def __init__(self, model: ModelDescription) -> None:
        self._model = model
        self._mappers = mappers_for(model.model_type)

    def resolve(self, name: str, fit: Callable[[Site], Site] = lambda site: site) -> Found | Absent:
        """`fit` raises a refusal for a module of the wrong shape, and the search then goes on."""
        misfit = None
        for mapper, candidates in self._tiers(name):
            fitting = {}
            for site in filter(None, map(self._model.sites.get, candidates)):
                try:
                    fitting[site.name] = fit(site)
                except AdapterRefused as refusal:
                    misfit = misfit or refusal
            if len(fitting) > 1:
                cause = f"could mean {list_names(fitting)}"
                raise AdapterRefused(Code.AMBIGUOUS, cause, "Rename its keys to the base model's own names.")
            if fitting:
                return Found(fitting.popitem()[1], mapper)
            if not misfit and (absent := self._absent(candidates)):
                return absent
        raise misfit or AdapterRefused(Code.NO_SUCH_MODULE, "not in the served model", WRONG_BASE)

    def is_transposed(self, site: Site) -> bool:
        return any(m.transposed and re.search(m.transposed, site.name) for m in self._mappers)

    def _tiers(self, name: str) -> Iterator[tuple[str, list[str]]]:
        yield "", [name]
        yield "", [self._model.engine_name(name)]
        for mapper in self._mappers:
            candidates = mapper.candidates(name)
            yield mapper.name, candidates
            yield mapper.name, [self._model.engine_name(candidate) for candidate in candidates]

    def _absent(self, candidates: list[str]) -> Absent | None:
        for candidate in candidates:
            while candidate:
                if candidate in self._model.absent:
                    return Absent(self._model.absent[candidate])
                candidate = candidate.rpartition(".")[0]
        return None
