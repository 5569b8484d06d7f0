"""The recurrences of Mamba 2 and the gated delta rule, a token at a time, on the engine's state caches."""

from itertools import pairwise

import torch
from torch.nn import functional


def convolve_next(x, states, taps, bias, activation, state_indices, *_):
    """One token for each request. The states are [slot, channel, earlier token]."""
    slots, kept = state_indices.flatten().long(), taps.shape[1] - 1
    window = torch.cat([states[slots, :, :kept], x.view(len(x), -1, 1).to(states.dtype)], -1)
    states[slots, :, :kept] = window[..., 1:]
    mixed = (window.float() * taps).sum(-1) + (0 if bias is None else bias)
    return (functional.silu(mixed) if activation else mixed).to(x.dtype).view(x.shape)


def _mamba_token(state, x, dt, decay, b, c, skip, gate):
    """`state` is [head, channel, state], and is advanced in place."""
    b, c = (grouped.float().repeat_interleave(len(x) // len(grouped), 0)[:, None] for grouped in (b, c))
    state.copy_(state * (dt[..., None] * decay).exp() + (dt * x)[..., None] * b)
    y = (state.float() * c).sum(-1) + (0 if skip is None else skip.reshape(len(x), -1) * x)
    return y if gate is None else y * functional.silu(gate)


def mamba_prompts(out, states, x, dt, decay, b, c, skip, gate, starts, chunk_states=None, chunk_starts=None):
    chunk_ends = [] if chunk_states is None else chunk_starts.tolist()[1:]
    for state, span in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(*span):
            inputs = x[t], dt[t, :, None], decay[:, None, None], b[t], c[t], skip
            out[t] = _mamba_token(state, *inputs, None if gate is None else gate[t])
            if t + 1 in chunk_ends:
                chunk_states[chunk_ends.index(t + 1)] = state


def mamba_next(states, x, dt, decay, b, c, skip, gate, dt_bias, softplus, sources, targets, _null, out, *_):
    dt = dt.float() + (0 if dt_bias is None else dt_bias)
    dt = functional.softplus(dt) if softplus else dt
    targets = sources if targets is None else targets
    for t, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        state = states[source].float().clone()
        out[t] = _mamba_token(state, x[t], dt[t], decay, b[t], c[t], skip, None if gate is None else gate[t])
        states[target] = state


def delta_rule(module):
    """The wheel's form takes bfloat16 only, so all of it is replaced."""

    def attend(mixed, b, a, out, name):
        context = module.get_forward_context()
        if context.attn_metadata is not None:
            layer = context.no_compile_layers[module._resolve_layer_name(name)]
            _delta_step(module, layer, context.attn_metadata[layer.prefix], mixed, b, a, out)

    module.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = attend


def _delta_step(module, layer, step, mixed, b, a, out):
    starts, slots = step.non_spec_query_start_loc, step.non_spec_state_indices_tensor
    continues = step.has_initial_state if step.has_initial_state is not None else slots >= 0
    convolution = module._unpacked_conv_weight(layer), layer.conv1d.bias, module._conv_buffer_view(layer)
    mixed = module.causal_conv1d_torch(mixed.t(), *convolution, starts, slots, continues).t().float()
    queries, keys, values = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    queries, keys = (_unit_heads(layer, each) for each in (queries, keys))
    values = values.unflatten(1, (layer.num_v_heads, 1, -1))
    kept = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()[
        ..., None, None
    ]
    written, memories = b.float().sigmoid()[..., None, None], module._ssm_state_view(layer)
    for slot, goes_on, span in zip(slots, continues, pairwise(starts.tolist()), strict=False):
        memory = memories[slot].float() if goes_on else torch.zeros(memories.shape[1:])
        for t in range(*span):
            memory = memory * kept[t]
            memory = memory + keys[t].mT @ (written[t] * (values[t] - keys[t] @ memory))
            out[t] = (queries[t] @ memory)[:, 0] / layer.head_k_dim**0.5
        memories[slot] = memory


def _unit_heads(layer, x):
    """[token, value head, 1, channel]"""
    x = x.unflatten(1, (layer.num_k_heads, 1, -1))
    x = x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    return x.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1)
