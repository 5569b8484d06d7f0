"""Learns what a live norm computes, and how many of its rows belong to one token."""

import copy
import inspect
import itertools
import re
from typing import Any

import torch
from torch import nn

from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.worker.model.describe import LiveModel
from vllm_lora_compat.engine.worker.model.shards import shard_of
from vllm_lora_compat.layers.norm import NormForm
from vllm_lora_compat.plan.description import Kind, Region, ServedModule

_HEAD_NORM = re.compile(r"(q|k|v|query|key)_?(layer)?norm")
_OTHER_INPUTS = (RuntimeError, ValueError, AssertionError)
_GATES = (["z"], ["gate"], ["g"])


def form_of(norm: Any) -> NormForm | None:
    """Found by running the norm, since its class does not tell. None if no known form matches."""
    norm = _with_known_weight(norm)
    forward = _plain_forward(norm)
    names = ("variance_epsilon", "eps", "epsilon")
    epsilon = next((getattr(norm, name) for name in names if hasattr(norm, name)), None)
    extra = _arguments(norm)
    if epsilon is None or extra not in ([], ["residual"], ["residuals"]):
        return None
    weight = norm.weight.detach()
    bias = torch.zeros_like(weight) if getattr(norm, "bias", None) is None else norm.bias.detach()
    x = (torch.linspace(-1, 3, 2 * len(weight)) ** 3).view(2, -1).to(weight)
    residual = x.flip(0, 1)
    try:
        with torch.no_grad():
            result = forward(x.clone(), *[residual.clone()] * len(extra))
    except _OTHER_INPUTS:  # it wants other axes, as a norm over an image's channels does
        return None
    actual = result[0] if isinstance(result, tuple) else result
    # Without the bias, which could drown out the difference between the forms.
    size = (actual - bias).float().norm()

    def matches(form: NormForm) -> bool:
        expected = form.apply(x + residual if form.adds_residual else x, weight, bias)
        return bool((expected - actual).float().norm() <= 0.03 * size)

    options = itertools.product((False, True), (0.0, 1.0), {False, isinstance(result, tuple)})
    matching = list(filter(matches, (NormForm(float(epsilon), *option) for option in options)))
    return matching[0] if len(matching) == 1 else None


def mark_scaled_later(live: LiveModel) -> None:
    for norm in live.description.modules.values():
        if norm.kind is Kind.NORM and norm.region is Region.LANGUAGE and not norm.has_bias:
            norm.is_scaled_later = bool(projection_after(live, norm)) or is_before_rotary(live, norm)


def projection_after(live: LiveModel, norm: ServedModule) -> ServedModule | None:
    """A gated norm ends a Mamba or linear attention block, whose output projection comes next."""
    layer, block = live.modules[norm.name], norm.name.rpartition(".")[0]
    if _arguments(layer)[:1] not in _GATES:
        return None
    siblings = (f"{block}.{leaf}" for leaf, _ in live.model.get_submodule(block).named_children())
    found = [name for name in siblings if hasattr(live.modules.get(name), "input_is_parallel")]
    projection = live.description.modules[found[0]] if len(found) == 1 else None
    return projection if projection and projection.shape[1] % norm.shape[0] == 0 else None


def is_before_rotary(live: LiveModel, norm: ServedModule) -> bool:
    """MiniMax has one kernel for the norms of queries and keys, with no other path."""
    return live.description.model_type == "minimax_m2" and hasattr(live.modules[norm.name], "forward_qkv")


def is_proportional(norm: Any) -> bool:
    """Whether each channel of its output is proportional to that channel's weight."""
    twin = _with_known_weight(norm)
    # With two axes, FlashInfer would take a sharded norm's all-reduce, and size its workspace for that.
    x = (torch.linspace(-1, 3, 2 * len(norm.weight)) ** 3).view(1, 2, -1).to(norm.weight)
    inputs = [x, x.flip(-1)] if _arguments(norm)[:1] in _GATES else [x]
    outputs = []
    try:
        with torch.no_grad():
            for _ in range(2):
                outputs.append(_plain_forward(twin)(*(each.clone() for each in inputs)).float() / twin.weight)
                twin.weight.copy_(twin.weight.flip(0))
    except _OTHER_INPUTS:
        return False
    return bool((outputs[0] - outputs[1]).norm() < 0.03 * outputs[0].norm())


def _arguments(norm: torch.nn.Module) -> list[str]:
    """Those after the input."""
    return list(inspect.signature(_plain_forward(norm)).parameters)[1:]


def _plain_forward(norm: nn.Module) -> Function:
    """`forward_native`, unless that is only the placeholder that all of vLLM's custom operators inherit."""
    owner = next((cls for cls in type(norm).__mro__ if "forward_native" in vars(cls)), None)
    forward: Function = getattr(
        norm, "forward_native" if owner and owner.__name__ != "CustomOp" else "forward"
    )
    return forward


def _with_known_weight(norm: Any) -> Any:
    """A copy. With the large weights of some trained norms, `w` and `1 + w` would give nearly the same."""
    twin = copy.copy(norm)
    small = torch.linspace(0.5, 1.5, len(norm.weight)).to(norm.weight)
    vars(twin)["_parameters"] = {**norm._parameters, "weight": torch.nn.Parameter(small, requires_grad=False)}
    if isinstance(bias := norm._parameters.get("bias"), torch.Tensor):
        twin._parameters["bias"] = torch.nn.Parameter(small.flip(0).to(bias) / 4, requires_grad=False)
    return twin


def rows_per_token(live: LiveModel, norm: ServedModule) -> int | None:
    """None where the layers around the norm do not tell."""
    prefix, width = norm.name.removesuffix(leaf := norm.name.rpartition(".")[2]), norm.shape[0]
    if of_heads := _HEAD_NORM.fullmatch(leaf):
        target = live.description.targets.get(f"{prefix}{of_heads[1][0]}_proj")
        if target is None or target.shape[0] % width:
            return None
        rows = shard_of(live.modules[target.module.name]).outputs
        held = int(((rows >= target.start) & (rows < target.start + target.shape[0])).sum())
        return max(held // width, 1)
    linears = [
        h for h in live.description.modules.values() if h.kind is Kind.LINEAR and h.region is norm.region
    ]
    beside = next((module for module in linears if module.name.startswith(prefix)), None)
    if norm.region is Region.CONNECTOR and beside and beside.shape[1] % width == 0:
        return beside.shape[1] // width  # a merger joins several patches into one token
    return 1 if any(module.shape[1] == width for module in linears) else None
