"""Learns what a live norm computes, and how many of its rows belong to one token."""

import inspect
import itertools
from typing import Any

import torch

from vllm_lora_compat.engine.describe import LiveModel
from vllm_lora_compat.layers.norm import NormForm
from vllm_lora_compat.plan.description import Host, Kind, Region


def form_of(norm: Any) -> NormForm | None:
    """Found by running the norm, since its class does not tell. None if no known form matches."""
    forward = getattr(norm, "forward_native", norm.forward)
    epsilon = next(
        (getattr(norm, n) for n in ("variance_epsilon", "eps", "epsilon") if hasattr(norm, n)), None
    )
    if epsilon is None or list(inspect.signature(forward).parameters)[1:] not in ([], ["residual"]):
        return None
    weight = norm.weight.detach()
    bias = torch.zeros_like(weight) if getattr(norm, "bias", None) is None else norm.bias.detach()
    x = (torch.linspace(-1, 3, 2 * len(weight)) ** 3).view(2, -1).to(weight)
    with torch.no_grad():
        actual = forward(x.clone())
    if not isinstance(actual, torch.Tensor):
        return None
    forms = (NormForm(float(epsilon), *options) for options in itertools.product((False, True), (0.0, 1.0)))
    # Beside the bias, which could drown out the difference between the forms.
    size = (actual - bias).float().norm()
    matching = [
        form for form in forms if (form.apply(x, weight, bias) - actual).float().norm() <= 0.03 * size
    ]
    return matching[0] if len(matching) == 1 else None


def rows_per_token(live: LiveModel, norm: Host) -> int | None:
    """None where the layers around the norm do not tell."""
    parent, _, leaf = norm.name.rpartition(".")
    width = norm.shape[0]
    prefix = f"{parent}." if parent else ""
    near = [
        h for h in live.description.hosts.values() if h.name.startswith(prefix) and h.kind is not Kind.NORM
    ]
    for host in near:
        qkv: Any = live.modules.get(host.name)
        if (
            host.name.rpartition(".")[0] == parent
            and getattr(qkv, "head_size", 0) == width
            and leaf[0] in "qkv"
        ):
            return int(qkv.num_heads if leaf[0] == "q" else qkv.num_kv_heads)
    linear = next((host for host in near if host.kind is Kind.LINEAR), None)
    if norm.region is Region.CONNECTOR and linear and linear.shape[1] % width == 0:
        return linear.shape[1] // width  # a merger joins several patches into one token
    return 1 if any(width in (*host.shape, *host.slices) for host in near) else None
