"""After warm-up, shows that each slot layer is in the code that requests run, or refuses what needs it.

A compile cache, a fusion or a captured graph could each leave one out, and nothing else would tell. The same
holds for the plugin's LoRA kernels, which are checked here as slot layers are.

Before warm-up, this module also fuses the slot layers that the engine leaves uncompiled.
"""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.changes import Feature
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.changes import Changes
from vllm_lora_compat.engine.compat.package import Function, logger
from vllm_lora_compat.engine.worker.attach import lora_kernels
from vllm_lora_compat.engine.worker.attach.mixins import SkippingStack, Stack
from vllm_lora_compat.engine.worker.model import data_parallel
from vllm_lora_compat.engine.worker.startup import unchecked
from vllm_lora_compat.engine.worker.startup.dummy_step import (
    DummyStep,
    Effect,
    ExecutionMode,
    StepTensors,
    changes_of,
    fault_alone,
    fault_of,
    is_visible,
)
from vllm_lora_compat.engine.worker.state import WorkerState, state_of_runner
from vllm_lora_compat.layers.norm import NormWeights
from vllm_lora_compat.layers.samples import noise, sample_for
from vllm_lora_compat.layers.scale_shift import ChannelScaleShift
from vllm_lora_compat.layers.slots import SlotLayer
from vllm_lora_compat.plan.description import Kind, Region
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import ModelRunner, WorkerBase


_REMEDY = "Restart with VLLM_DISABLE_COMPILE_CACHE=1. If it is refused again, add --enforce-eager."
_KERNELS_REMEDY = f"Restart with {settings.DISABLE}={lora_kernels.PATCH}."

Fusable = ChannelScaleShift | NormWeights


@dataclass(frozen=True)
class _Group:
    """One feature on the same module of every layer. These are checked together, as they compile alike."""

    name: str
    feature: Feature
    has_own_kernels: bool = False  # it is one of the engine's LoRA layers, and no slot layer


@dataclass(frozen=True)
class _Sample:
    """Puts made-up contents into one layer's slot, and takes them out again."""

    fill: Callable[[int], None]
    empty: Callable[[int], None]


_Groups = dict[_Group, dict[str, _Sample]]  # each group's samples, by the module's name


def load_model(original: Function) -> Function:
    """Wraps the worker's `load_model`, so that its warm-up will include the self-check.

    The warm-up is wrapped on the instance, since a platform's worker may have its own.
    """

    def load(worker: WorkerBase, *args: object, **kwargs: object) -> object:
        result = original(worker, *args, **kwargs)
        runner = cast("ModelRunner", worker.model_runner)
        state = state_of_runner(runner)
        original_warm_up = symbols.WARM_UP.of(worker)
        if state is None or original_warm_up is None:
            return result
        if state.layers.holders or state.kernels.in_use() or data_parallel.has_peers(runner):
            warm_up = functools.partial(_warm_up, state, runner, original_warm_up)
            setattr(worker, symbols.WARM_UP.name_on(worker), warm_up)
        return result

    return load


def _warm_up(state: WorkerState, runner: Any, original: Function, *args: object, **kwargs: object) -> object:
    """Runs the worker's warm-up. The first time, it fuses slot layers before, and checks them after."""
    if state.is_warm or state.store.entries:  # the slots are no longer free to write in
        return original(*args, **kwargs)
    state.is_warm = True
    if state.layers.builder.layout.device.type == "cuda":
        fuse(state.manager.model, state.changes)
    result = original(*args, **kwargs)
    if not symbols.DECODE_LENGTH.name_on(runner):
        if state.layers.holders and not state.layers.live.deployment.features.is_eager:
            unchecked.leave_out("self-check", "it needs vLLM's V2 model runner")
        return result
    try:
        has_faults = _check(state, runner)
    except Exception as error:  # a model may raise anything, and plain LoRA can still be served
        logger.warning(
            "vllm-lora-compat could not check its layers in the compiled model (%s).", printable(repr(error))
        )
        logger.debug("The self-check failed.", exc_info=True)
        unchecked.refuse(state, "self-check")
        return result
    if has_faults:
        unchecked.stop_if_required("Some of the layers of vllm-lora-compat failed the self-check.")
    return result


@torch.inference_mode()
def _check(state: WorkerState, runner: ModelRunner) -> bool:
    """Tries every group in each execution mode, and refuses faulty ones. Returns whether it found any."""
    dummy_step = DummyStep(runner, state.manager)
    started = time.perf_counter()
    modes = dummy_step.modes()
    if len(modes) == 1:  # the model only runs eagerly
        return False
    in_model = _slot_layer_groups(state, (Kind.EMBEDDING, Kind.LINEAR, Kind.NORM)) | _kernel_groups(state)
    at_head = _slot_layer_groups(state, (Kind.HEAD, Kind.DIGITS)) if runner.is_last_pp_rank else {}
    if why_not := data_parallel.why_not_in_step(runner, (modes, list(in_model))):
        raise RuntimeError(why_not)
    if not in_model and not at_head:
        return False
    with dummy_step.set_up() as slot:
        by_mode = {mode: _measure(in_model, slot, functools.partial(dummy_step.run, mode)) for mode in modes}
        unseen = [group for group, changes in by_mode[ExecutionMode.EAGER].items() if not is_visible(changes)]
        faults = _faults_in_model(by_mode)
        if at_head:
            layout = state.layers.builder.layout
            width = _head_width(state, at_head)
            hidden = noise(2, width).to(layout.device, layout.dtype)
            in_logits = _measure(at_head, slot, functools.partial(dummy_step.logits, hidden))
            for group, changes in in_logits.items():
                if fault := fault_alone(changes):
                    faults[group] = f"{fault} in the logits"
    # A slot layer whose effect does not show passes only if it is not compiled, or if a slot layer for the
    # same feature works elsewhere.
    slot_layers = {group for group in in_model if not group.has_own_kernels}
    working_features = {group.feature for group in slot_layers if group not in faults and group not in unseen}
    not_compiled = _slot_layer_groups(state, (Kind.EMBEDDING,)) if symbols.USES_EMBEDS.of(runner) else {}
    for group in slot_layers.intersection(unseen) - not_compiled.keys():
        if group.feature not in working_features:
            faults.setdefault(group, "cannot be seen in a dummy step")
    groups = in_model | at_head
    # Kernels whose effect does not show are not reported. They have already been seen to work by themselves.
    for group in list(unseen):
        if group.has_own_kernels and group not in faults:
            unseen.remove(group)
            del groups[group]
    for group, fault in faults.items():
        _refuse(state, group, groups[group], fault)
    passed = [group for group in groups if group not in faults and group not in unseen]
    note = ""
    if unseen:
        unseen_names = dict.fromkeys(group.name for group in unseen)
        note = f" A dummy step does not reach {', '.join(unseen_names)}."
    logger.info(
        "Self-check: %d of %d kinds of layer work (%s), in %.2f s.%s",
        len(passed),
        len(groups),
        ", ".join(mode.value for mode in modes),
        time.perf_counter() - started,
        note,
    )
    return bool(faults)


def _refuse(state: WorkerState, group: _Group, modules: Iterable[str], fault: str) -> None:
    """Warns of a group's fault, and has adapters that need its feature on these modules refused."""
    if group.has_own_kernels:
        layer = "kernel"
        remedy = _KERNELS_REMEDY
    else:
        layer = "layer"
        remedy = _REMEDY
    logger.warning(
        "The plugin's %s for %s on %s %s, so adapters that need it are refused.",
        layer,
        group.feature.value,
        group.name,
        fault,
    )
    refusal = AdapterRefused(Code.UNSUPPORTED_LAYER, f"the plugin's {layer} for it {fault}", remedy)
    state.room.obstacles |= {(module, group.feature): refusal for module in modules}


def _slot_layer_groups(state: WorkerState, kinds: tuple[Kind, ...]) -> _Groups:
    """Returns the slot layers on the language model's modules of these kinds, in their groups."""
    groups: _Groups = {}
    for (name, feature), holder in state.layers.holders.items():
        module = state.served.description.modules[name]
        if module.kind in kinds and module.region is Region.LANGUAGE and isinstance(holder.layer, SlotLayer):
            sample = _Sample(functools.partial(_fill, holder.layer), holder.layer.empty)
            groups.setdefault(_Group(_group_name(name), feature), {})[name] = sample
    return groups


def _kernel_groups(state: WorkerState) -> _Groups:
    """Returns the engine's LoRA layers that run the plugin's kernels, in their groups."""
    groups: _Groups = {}
    for name, kernels in state.kernels.in_use().items():
        group = _Group(_group_name(name), Feature.LOW_RANK, has_own_kernels=True)
        groups.setdefault(group, {})[name] = _Sample(kernels.fill, kernels.empty)
    return groups


def _fill(layer: SlotLayer, slot: int) -> None:
    layer.fill(slot, *sample_for(layer))


def _group_name(name: str) -> str:
    """Returns a module's name with `*` for the layer's number, such as `model.layers.*.mlp.up_proj`."""
    return re.sub(r"\.\d+\.", ".*.", name)


def _head_width(state: WorkerState, at_head: _Groups) -> int:
    """Returns the size of the hidden states that the output head takes."""
    module = next(module for modules in at_head.values() for module in modules)
    return state.served.description.modules[module].shape[1]


def _faults_in_model(by_mode: dict[ExecutionMode, dict[_Group, dict[str, Effect]]]) -> dict[_Group, str]:
    """Returns the first fault of each group whose effect departs from that in the mode before."""
    faults: dict[_Group, str] = {}
    for earlier, later in itertools.pairwise(by_mode):
        for group, changes in by_mode[later].items():
            if fault := fault_of(by_mode[earlier][group], changes):
                faults.setdefault(group, f"{fault} when the model is {later.value}")
    return faults


def _measure(groups: _Groups, slot: int, run: Callable[[], StepTensors]) -> dict[_Group, dict[str, Effect]]:
    """Fills the slot for one group at a time, and returns each group's effect on what `run` records.

    Every worker makes the same runs, whatever it sees, since a step holds collectives.
    """
    if not groups:
        return {}
    before = _on_host(run())
    changed = {}
    for group, layers in groups.items():
        try:
            for layer in layers.values():
                layer.fill(slot)
            changed[group] = _on_host(run())
        finally:
            for layer in layers.values():
                layer.empty(slot)
    after = _on_host(run())
    return {group: changes_of(before, seen, after) for group, seen in changed.items()}


def _on_host(seen: StepTensors) -> StepTensors:
    """Moves the tensors to the CPU in one copy, since each separate copy would wait for the device."""
    if not seen:
        return seen
    joined = torch.cat(list(seen.values()), 1).cpu()
    return dict(zip(seen, joined.split([tensor.shape[1] for tensor in seen.values()], 1), strict=True))


@torch.inference_mode()
def fuse(model: nn.Module, changes: Changes) -> None:
    """Fuses the slot layers that the engine leaves uncompiled, if the result agrees with the plain form.

    Call this before graphs are captured, while the slots are empty.
    """
    found: dict[type, Fusable] = {}
    for stack in _uncompiled_stacks(model):
        for each in stack.each():
            if isinstance(each, Fusable):
                found.setdefault(type(each), each)
                changes.set(stack, "is_fused", True)
    for layer in found.values():
        layer.kernel.fuse()
        changes.on_undo(layer.kernel.unfuse)
        try:
            _check_fused(layer)
        except Exception as error:  # the plain form serves as well
            layer.kernel.unfuse()
            logger.warning("%s runs unfused, and slower: %s", type(layer).__name__, printable(repr(error)))


def _uncompiled_stacks(module: nn.Module) -> Iterator[Stack]:
    """Yields the stacks of slot layers outside compiled modules, except those that skip idle slots."""
    if isinstance(module, Stack):
        if not isinstance(module, SkippingStack):
            yield module
    elif vars(module).get("do_not_compile", True):
        for child in module.children():
            yield from _uncompiled_stacks(child)


def _check_fused(layer: Fusable) -> None:
    """Raises if a layer's fused kernel disagrees with its plain form.

    It tries several rows and then one row, since those are compiled separately.
    """
    shape = layer.gain.shape[1:] if isinstance(layer, ChannelScaleShift) else layer.token_shape
    layer.fill(0, *sample_for(layer))
    try:
        for slots in ([0, -1, 0, layer.slots + 9, -1], [0]):
            x = noise(len(slots), *shape, seed=2).to(layer.device, layer.dtype)
            output = noise(len(slots), *shape, seed=3).to(layer.device, layer.dtype)
            indices = torch.tensor(slots, device=layer.device)
            fused = layer.fused(x, output, indices)
            plain = layer(x, output, torch.where(indices == 0, 0, layer.slots))
            margin = 8 * torch.finfo(layer.dtype).eps
            torch.testing.assert_close(fused, plain, atol=margin, rtol=margin)
    finally:
        layer.empty(0)
