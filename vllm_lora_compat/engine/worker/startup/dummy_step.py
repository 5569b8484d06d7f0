"""Runs a step of two dummy requests in each of the engine's execution modes, and compares what a slot did."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.changes import Changes
from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.worker.model.probe import uncompiled

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRAModelManager, ModelRunner

StepTensors = dict[str, Tensor]  # in the order that the step made them, each with a row for each request
_VISIBLE = 0.05  # an effect counts as visible above this share of a typical value
NO_NUMBERS = "cannot be seen in any finite output"
NOT_FINITE = "gives values that are not finite"
_ADAPTER = 1  # the first of the engine's dummy adapters, whose factors are zero


# Measuring what filling a slot did to a dummy step, and whether two ways to run that step agree on it.


@dataclass(frozen=True)
class Effect:
    """What filling a slot did to one tensor of a dummy step.

    `own` and `others` are shares of a typical value, beyond what differs between two equal steps.
    """

    own: float  # how far the request with the adapter moved
    others: float  # how far the other requests moved
    usual: Tensor  # the row of the request with the adapter, while its slot is empty
    moved: Tensor  # what filling the slot adds to that

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.own + self.others)


def changes_of(before: StepTensors, seen: StepTensors, after: StepTensors) -> dict[str, Effect]:
    """Returns the effect on each tensor, from steps before, while and after the slot was filled.

    A dummy step may read memory that nothing wrote, so a tensor counts only if it is finite while the slot is
    empty.
    """
    changes = {}
    for name, usual in before.items():
        if name not in seen or name not in after:
            continue
        moved = seen[name] - usual
        drift = float((after[name] - usual).abs().max())
        if math.isfinite(drift):
            typical = usual.abs().median().clamp(min=0.01)
            own, *others = ((moved.abs().amax(1) - 4 * drift).clamp(min=0) / typical).tolist()
            changes[name] = Effect(own, sum(others), usual[0], moved[0])
    return changes


def is_visible(changes: dict[str, Effect]) -> bool:
    """Returns whether the request with the adapter moved visibly in any tensor."""
    return any(change.is_finite and change.own > _VISIBLE for change in changes.values())


def fault_alone(changes: dict[str, Effect]) -> str:
    """Returns what is wrong with a layer's effect, or "" if nothing is, without a reference.

    This is for a layer whose own output is seen, so that it is certain to have an effect.
    """
    if not changes:
        return NO_NUMBERS
    if not all(change.is_finite for change in changes.values()):
        return NOT_FINITE
    if not is_visible(changes):
        return "has no effect"
    if _leaks(list(changes.values())):
        return "changes other requests"
    return ""


def fault_of(reference: dict[str, Effect], actual: dict[str, Effect]) -> str:
    """Returns how a layer's effect departs from the reference, or "" if it does not.

    Only the tensors that both steps recorded are compared.
    """
    both = [name for name in reference if name in actual]
    if not both:
        return NO_NUMBERS
    names = [name for name in both if reference[name].is_finite]
    if not names:
        return NOT_FINITE
    expected = [reference[name] for name in names]
    found = [actual[name] for name in names]
    if not all(change.is_finite for change in found):
        return NOT_FINITE
    pairs = [(reference[name], actual[name]) for name in names if reference[name].own > _VISIBLE]
    if pairs:
        if max(change.own for change in found) < max(change.own for change in expected) / 10:
            return "has no effect"
        # Rounding grows from layer to layer, so only the first tensor is held to the size of the change.
        if _differs(*pairs[0]) or any(_is_opposite(*pair) for pair in pairs):
            return "has another effect"
    if _leaks(found) and not _leaks(expected):
        return "changes other requests"
    return ""


def _differs(expected: Effect, found: Effect) -> bool:
    """Returns whether two effects differ by more than half of the expected one, beyond rounding."""
    rounding = 4 * (found.usual - expected.usual).norm()
    return bool((found.moved - expected.moved).norm() > expected.moved.norm() / 2 + rounding)


def _is_opposite(expected: Effect, found: Effect) -> bool:
    return found.own > _VISIBLE and bool(torch.cosine_similarity(expected.moved, found.moved, 0) < -0.5)


def _leaks(changes: list[Effect]) -> bool:
    """Returns whether filling the slot also moved the requests that have no adapter."""
    # The limit is not zero, since a quantised layer may take one scale from all of its rows.
    return max(change.others for change in changes) > max(_VISIBLE, max(change.own for change in changes) / 2)


# Running the dummy step.


class ExecutionMode(enum.Enum):
    """A way in which the engine runs the model. Each is compared with the one before it."""

    EAGER = "eager"
    COMPILED = "compiled"
    REPLAYED = "replayed from a graph"


class DummyStep:
    """Runs a step of two dummy requests, the first with an adapter, and records its tensors."""

    def __init__(self, runner: ModelRunner, manager: LoRAModelManager) -> None:
        self._runner: Any = runner
        self._manager = manager
        self._requests = min(2, runner.max_num_reqs)
        self._tokens = self._requests * runner.decode_query_len
        self._seen: StepTensors = {}

    def modes(self) -> list[ExecutionMode]:
        """Returns the execution modes that this engine uses, beginning with eager."""
        modules = self._runner.model.modules()
        is_compiled = any(vars(module).get("do_not_compile") is False for module in modules)
        has_graphs = symbols.HAS_GRAPHS.of(self._runner.cudagraph_manager)
        modes = [ExecutionMode.EAGER]
        if is_compiled:
            modes.append(ExecutionMode.COMPILED)
        if has_graphs:
            modes.append(ExecutionMode.REPLAYED)
        return modes

    @contextmanager
    def set_up(self) -> Iterator[int]:
        """Prepares the runner for dummy steps, yields the first request's slot, and restores the runner."""
        runner = self._runner
        changes = Changes()
        with runner.maybe_setup_dummy_loras(runner.lora_config, remove_lora=False):
            try:
                self._patch_runner(changes)
                self._set_adapters([1] * self._requests)
                yield self._manager.lora_index_to_id.index(_ADAPTER)
            finally:
                changes.undo()
                runner.kv_connector.set_disabled(False)  # a dummy step that fails leaves it off
                runner.lora_manager.remove_all_adapters()

    def run(self, mode: ExecutionMode) -> StepTensors:
        """Runs one step. Returns the model's outputs and, where Python runs, the inputs of attention."""
        runner = self._runner
        self._seen = {}
        with Changes() as changes:
            if mode is not ExecutionMode.REPLAYED:
                name = symbols.HAS_GRAPHS.name_on(runner.cudagraph_manager)
                if name:
                    changes.set(runner.cudagraph_manager, name, False)
            if not runner.is_first_pp_rank:  # the last step may have added to them
                for tensor in runner.intermediate_tensors.tensors.values():
                    tensor[: self._tokens].fill_(1)
            with uncompiled(runner.model) if mode is ExecutionMode.EAGER else nullcontext():
                hidden, _ = runner._dummy_run(self._tokens, uniform_decode=True)
        self._record("output", hidden)
        return self._seen

    def logits(self, hidden: Tensor) -> StepTensors:
        """Runs the output head on these hidden states, with the adapter on the first row."""
        self._set_adapters([1] * self._requests)
        logits = self._runner.model.compute_logits(hidden[: self._requests].clone())
        return {"logits": logits.float().clamp(-1e4, 1e4)}

    def _patch_runner(self, changes: Changes) -> None:
        """Patches the runner and the attention layers, so that a step has our adapter and is recorded."""
        runner = self._runner
        changes.set(runner, "speculator", None)
        changes.set(runner, "maybe_dummy_run_with_lora", self._with_our_adapters)
        changes.set(runner, "execute_model", functools.partial(self._execute, runner.execute_model))
        # A dummy step has no KV cache to carry queries, keys and values on to the output.
        for name, module in runner.model.named_modules():
            if original := getattr(vars(module).get("impl"), "forward", None):
                changes.set(module.impl, "forward", functools.partial(self._attend, name, original))

    @contextmanager
    def _with_our_adapters(
        self, _config: object, num_scheduled_tokens: Sequence[int], **_: object
    ) -> Iterator[None]:
        """Stands in for the runner's own choice of adapters for a dummy step."""
        self._set_adapters(num_scheduled_tokens)
        yield

    def _set_adapters(self, tokens: Sequence[int]) -> None:
        """Gives the first request the adapter, and the others none. `tokens` has each one's length."""
        adapters = (_ADAPTER,) + (0,) * (len(tokens) - 1)
        by_token = tuple(each for each, count in zip(adapters, tokens, strict=True) for _ in range(count))
        request = symbols.REQUEST.require()(f"warmup_{_ADAPTER}", _ADAPTER, "/not/read")
        self._runner._set_active_loras(adapters, by_token, {request})

    def _execute(self, original: Function, *args: object, **kwargs: object) -> object:
        """Runs the model, and records the tensors that it passes to the next stage of a pipeline."""
        result = original(*args, **kwargs)
        for name, tensor in getattr(result, "tensors", {}).items():
            self._record(name, tensor)
        return result

    def _attend(self, name: str, original: Function, *args: object, **kwargs: object) -> object:
        """Records an attention layer's queries, keys and values, and runs it."""
        for index, tensor in enumerate(args[1:4]):
            self._record(f"{name}.{index}", tensor)
        # A kernel may skip a request with nothing to attend to, such as a dummy one that has no encoder
        # input. What that memory held before would then look like an adapter's effect.
        if isinstance(output := kwargs.get("output"), Tensor):
            output.zero_()
        return original(*args, **kwargs)

    def _record(self, name: str, value: object) -> None:
        """Records a copy of a floating-point tensor, with one row for each request. Ignores other values."""
        if isinstance(value, Tensor) and value.is_floating_point() and len(value) >= self._tokens:
            self._seen[name] = value[: self._tokens].to(torch.float32, copy=True).reshape(self._requests, -1)
