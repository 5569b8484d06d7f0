"""Which of the engine's slot indices apply to a module."""

import inspect
from typing import Any

from torch import nn

from vllm_lora_compat.engine import obstacles, package
from vllm_lora_compat.engine.inner_model import model_of, prefix_of
from vllm_lora_compat.layers.slots import FollowingSlots, Slots
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.mappers.towers import is_in_tower
from vllm_lora_compat.plan.description import Region
from vllm_lora_compat.refusal import MERGE_OR_PARTIAL, AdapterRefused, Code


class Routing:
    def __init__(self, manager: Any) -> None:
        self._manager, self._model, self._prefix = manager, model_of(manager), prefix_of(manager)
        platform = package.find(".platforms:current_platform")
        self.updates_in_place = bool(
            not hasattr(type(platform), "can_update_inplace") or platform.can_update_inplace()
        )
        self._slots: dict[tuple[int, str], Slots] = {}
        self._pooled = {id(module) for module in self.pooler_modules()}
        self._prefixes: list[tuple[str, Region]] = []
        if hasattr(self._model, "get_mm_mapping"):
            parts = self._model.get_mm_mapping()
            by_region = {
                Region.LANGUAGE: parts.language_model,
                Region.CONNECTOR: parts.connector,
                Region.TOWER: parts.tower_model,
            }
            self._prefixes = [
                (prefix, region) for region, prefixes in by_region.items() for prefix in prefixes
            ]
            self._prefixes.sort(key=lambda entry: -len(entry[0]))

    def pooler_modules(self, task: str | None = None) -> list[nn.Module]:
        """The modules that see one row for each request: those of one task's pooler, or of every task's."""
        pooler = getattr(self._model, "pooler", None)
        by_task = getattr(pooler, "poolers_by_task", None) or {task: pooler}
        poolers = [by_task[task]] if task in by_task else by_task.values()
        return [module for each in poolers if isinstance(each, nn.Module) for module in each.modules()]

    def region_of(self, name: str, module: nn.Module) -> Region:
        if id(module) in self._pooled or (is_in_head(name) and not self._runs_in_forward(name)):
            return Region.POOLER
        if not self._prefixes:
            return Region.TOWER if is_in_tower(name) else Region.LANGUAGE
        unlisted = Region.LANGUAGE if is_in_head(name) else Region.TOWER
        return next((region for prefix, region in self._prefixes if name.startswith(prefix)), unlisted)

    def _runs_in_forward(self, name: str) -> bool:
        """Some poolers reach the head through a function, so holding no reference to it proves nothing."""
        forwards = (vars(cls).get("forward") for cls in type(self._model).__mro__)
        root = name.partition(".")[0]
        return any(root in inspect.unwrap(forward).__code__.co_names for forward in forwards if forward)

    def obstacle(self, name: str, region: Region) -> AdapterRefused | None:
        if region not in (Region.TOWER, Region.CONNECTOR):
            return None
        is_on = getattr(self._manager.lora_config, "enable_tower_connector_lora", None)
        if is_on is None:
            return obstacles.NO_TOWERS
        if is_on and self._prefixes and self._manager._get_punica_wrapper(self._prefix + name) is not None:
            return None
        model = self._model
        if not is_on and getattr(
            model, "supports_tower_connector_lora", hasattr(model, "get_num_mm_encoder_tokens")
        ):
            return obstacles.TOWERS_OFF
        return AdapterRefused(
            Code.TOWER, "vLLM cannot apply adapters to this model's towers", MERGE_OR_PARTIAL
        )

    def token_slots(self, name: str = "", region: Region = Region.LANGUAGE) -> Slots:
        if region is Region.POOLER:
            return self.request_slots()
        if region is Region.LANGUAGE:
            return self._view(self._language_wrapper(), "_token_lora_indices")
        return self._view(
            self._manager._get_punica_wrapper(self._prefix + name), "_token_lora_indices", may_overflow=True
        )

    def request_slots(self) -> Slots:
        """For the rows that are sampled from, or pooled."""
        return self._view(self._language_wrapper(), "_sampler_indices")

    def _language_wrapper(self) -> Any:
        wrappers = getattr(self._manager, "punica_wrapper_mapping", None)
        return next(iter(wrappers.values())) if wrappers else self._manager.punica_wrapper

    def _view(self, wrapper: Any, buffer: str, may_overflow: bool = False) -> Slots:
        key = (id(wrapper), buffer)
        if key not in self._slots:
            indices = getattr(wrapper, buffer).fill_(-1)  # the engine leaves it uninitialised
            count = self._manager.lora_slots
            self._slots[key] = (
                Slots(indices, count, may_overflow)
                if self.updates_in_place
                else FollowingSlots(wrapper, buffer, count, may_overflow)
            )
        return self._slots[key]
