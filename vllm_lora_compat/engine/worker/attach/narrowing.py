"""Has the engine wrap only the layers that the adapters change, each at the rank that it needs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING

from torch import Tensor, nn

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.compat.patching.journal import Changes, Journal
from vllm_lora_compat.engine.deployment import deployment_being_built
from vllm_lora_compat.engine.worker.attach.engine_layers import EngineLayer
from vllm_lora_compat.engine.worker.model.describe import LiveModel
from vllm_lora_compat.plan.capacity.narrowing import Narrowing
from vllm_lora_compat.plan.capacity.room import is_engines_own

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAConfig

_TAKE_AN_OFFSET = ("PunicaWrapperGPU", "PunicaWrapperCPU")  # other platforms' kernels might ignore it
_LOOPS_OVER_SLICES = "PunicaWrapperCPU"
_WRAPPED = ".base_layer."


def experts_take_lora(original: Function) -> Function:
    """A block of experts asks this as it is built, and chooses its kernels by the answer."""

    def ask(*args: object, **kwargs: object) -> object:
        is_from_experts = len(args) == 2 and not kwargs  # the manager also gives its fused layers
        deployment = deployment_being_built() if is_from_experts else None
        return False if deployment and deployment.leaves_experts_out else original(*args, **kwargs)

    return ask


@contextmanager
def narrowed(live: LiveModel, narrow: Narrowing | None) -> Iterator[None]:
    """While the engine wraps the model."""
    if narrow is None:
        yield
        return
    own = [name for name, module in live.description.modules.items() if is_engines_own(module)]
    left_out = {id(live.modules[name]) for name in own if name not in narrow.ranks}
    if not symbols.EXTRA_VOCABULARY.exists():  # old engines pad their tables, and mask that in these layers
        left_out |= set(map(id, filter(symbols.EMBEDDING.is_class_of, live.model.modules())))
    ranks = {id(live.modules[name]): rank for name, rank in narrow.ranks.items()}
    model, journal = live.manager.model, Journal()
    list_modules, wrap = model.named_modules, symbols.WRAP_LAYER.get()

    def named_modules(*args: object, **kwargs: object) -> Iterator[tuple[str, nn.Module]]:
        return (each for each in list_modules(*args, **kwargs) if id(each[1]) not in left_out)  # type: ignore[arg-type]

    def from_layer(
        layer: nn.Module, slots: int, config: LoRAConfig, *args: object, **kwargs: object
    ) -> object:
        if (rank := ranks.get(id(layer), config.max_lora_rank)) < config.max_lora_rank:
            config = copy.copy(config)
            config.max_lora_rank = rank  # type: ignore[assignment]
        return wrap(layer, slots, config, *args, **kwargs)

    try:
        journal.of("narrow-layers").set(model, "named_modules", named_modules)
        journal.of("narrow-layers").set(*symbols.WRAP_LAYER.locate(), from_layer)
        yield
    finally:
        journal.undo()
    logger.info(
        "Only %d of %d layers get LoRA kernels, as no adapter changes the others.", len(ranks), len(own)
    )


def skip_unchanged_slices(
    live: LiveModel, narrow: Narrowing, layers: dict[str, EngineLayer], changes: Changes
) -> None:
    """A GPU's kernels take a run of slices in one launch, so there an unchanged one in the middle stays."""
    for name in narrow.rows.keys() & layers.keys():
        wrapper, widths = live.manager.modules[layers[name].name], live.description.modules[name].slices
        kernels = symbols.LAYER_KERNELS.of(wrapper)
        if type(kernels).__name__ not in _TAKE_AN_OFFSET or len(widths) != len(
            symbols.SLICES.of(wrapper, ())
        ):
            continue
        if hasattr(wrapper, "lora_bias_stacked"):  # up to 0.11.0, the kernels take other arguments
            continue
        edges = list(accumulate(widths, initial=0))
        changed = [
            index
            for index in range(len(widths))
            if any(rows.start < edges[index + 1] and edges[index] < rows.stop for rows in narrow.rows[name])
        ]
        runs = [slice(index, index + 1) for index in changed]
        if runs and type(kernels).__name__ != _LOOPS_OVER_SLICES:
            runs = [slice(runs[0].start, runs[-1].stop)]
        if 0 < sum(run.stop - run.start for run in runs) < len(widths):
            changes.set(wrapper, symbols.LAYER_KERNELS.name_on(wrapper), _SomeSlices(kernels, runs))


class _SomeSlices:
    """One layer's view of the engine's kernels."""

    def __init__(self, kernels: object, runs: list[slice]) -> None:
        self._kernels, self._runs = kernels, [(run.start, run.stop) for run in runs]

    def __getattr__(self, name: str) -> object:
        return getattr(self._kernels, name)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        a: tuple[Tensor, ...],
        b: tuple[Tensor, ...],
        scale: float,
        widths: tuple[int, ...],
        **options: object,
    ) -> None:
        for first, end in self._runs:
            self._kernels.add_lora_linear(  # type: ignore[attr-defined]
                y,
                x,
                a[first:end],
                b[first:end],
                scale,
                widths[first:end],
                offset_start=sum(widths[:first]),
                **options,
            )


def take_any_names(live: LiveModel, changes: Changes) -> None:
    """verl, and some models' own loaders, take all layers to be wrapped if any is.

    So while weights are loaded, no layer is wrapped and no name says so.
    """
    usual, journal = live.model.load_weights, Journal()

    @functools.wraps(usual)
    def load_weights(weights: Iterable[tuple[str, Tensor]], *args: object, **kwargs: object) -> object:
        try:
            for parent in list(live.model.modules()):
                for name, child in list(parent._modules.items()):
                    if symbols.LORA_LAYER.is_class_of(child):
                        journal.of("narrow-layers").set_item(parent._modules, name, child.base_layer)
            return usual(((name.replace(_WRAPPED, "."), weight) for name, weight in weights), *args, **kwargs)
        finally:
            journal.undo()

    changes.set(live.model, "load_weights", load_weights)
