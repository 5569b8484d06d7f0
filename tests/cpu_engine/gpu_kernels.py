"""PyTorch versions of the GPU kernels of old releases.

Their key cache is [block, kv head, head size / x, place, x], and their value cache
[block, kv head, head size, place].
"""

import inspect

import torch


def reshape_and_cache(key, value, key_cache, value_cache, slots, cache_dtype, *_):
    assert cache_dtype == "auto", "no stand-in for an FP8 cache"
    is_real, block_size = slots >= 0, value_cache.shape[3]
    blocks, places = slots[is_real] // block_size, slots[is_real] % block_size
    key_cache[blocks, :, :, places] = key[is_real].unflatten(-1, (-1, key_cache.shape[4]))
    value_cache[blocks, :, :, places] = value[is_real]


def copy_blocks(key_caches, value_caches, pairs):
    sources, targets = pairs.unbind(1)
    for cache in key_caches + value_caches:
        cache[targets] = cache[sources]


def paged_attention_v1(
    out, query, key_cache, value_cache, _kv_heads, scale, tables, lengths, block_size, _n, alibi, *_
):
    assert alibi is None, "no stand-in for ALiBi"
    for row, length in enumerate(lengths.tolist()):
        past = torch.arange(length)
        keys, values = (
            cache[tables[row, past // block_size].long(), :, :, past % block_size]
            .flatten(2)
            .repeat_interleave(query.shape[1] // value_cache.shape[1], 1)
            .float()
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("hd,khd->hk", query[row].float(), keys) * scale
        out[row] = torch.einsum("hk,khd->hd", scores.softmax(-1), values)


def paged_attention_v2(out, _sums, _maxima, _partial, *rest):
    paged_attention_v1(out, *rest)


def cached_prompt_attention(
    out, query, key_cache, value_cache, starts, key_starts, _q, _k, scale, _causal, tables, alibi
):
    """Each prompt token attends as if it were being decoded."""
    request = torch.repeat_interleave(starts.diff().long())
    lengths = (key_starts.diff() - starts[1:])[request] + torch.arange(len(request)) + 1
    block_size = value_cache.shape[3]
    paged_attention_v1(
        out, query, key_cache, value_cache, 0, scale, tables[request], lengths, block_size, 0, alibi
    )


def prefix_attention(original):
    """The prefix comes from the cache, and the rest of the prompt from this step's own keys and values."""
    names = list(inspect.signature(original).parameters)

    def kernel(*args, **kwargs):
        given = dict(zip(names, args, strict=False)) | kwargs
        query, lengths, block_size = given["q"], given["b_seq_len"].tolist(), given["v_cache"].shape[3]
        edges = [*given["b_start_loc"][: len(lengths)].tolist(), len(query)]
        for blocks, length, start, end in zip(given["b_loc"], lengths, edges, edges[1:], strict=False):
            past = torch.arange(length - (end - start))
            places = (blocks[past // block_size].long(), slice(None), slice(None), past % block_size)
            keys, values = (
                torch.cat([given[f"{name}_cache"][places].flatten(2), given[name][start:end]]).transpose(0, 1)
                for name in "kv"
            )
            keys, values = (t.repeat_interleave(query.shape[1] // len(t), 0) for t in (keys, values))
            mask = torch.ones(end - start, length, dtype=torch.bool).tril(len(past))
            rows = query[start:end].transpose(0, 1)
            attended = torch.nn.functional.scaled_dot_product_attention(rows, keys, values, mask)
            given["o"][start:end] = attended.transpose(0, 1)

    return kernel


def experts(_method, layer, x, router_logits, top_k, renormalize, **_):
    weights, chosen = router_logits.float().softmax(-1).topk(top_k)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    gate, up = torch.einsum("th,tkoh->tko", x, layer.w13_weight[chosen]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * weights[..., None].to(x.dtype)
    return torch.einsum("tki,tkhi->th", inner, layer.w2_weight[chosen])


def prompt_attention(query, key, value, attn_bias=None, p=0.0, scale=None):
    heads_first = [part.flatten(2, -2).transpose(1, 2).float() for part in (query, key, value)]
    mask = attn_bias.materialize((query.shape[1], key.shape[1])) if attn_bias is not None else None
    mask = mask if mask is None else mask.clamp(min=-1e30)  # torch 2.4 gives NaN for a block of -inf
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=mask, scale=scale)
    return out.transpose(1, 2).reshape(query.shape).to(query.dtype).contiguous()


def lora_kernel(name, original):
    """Arguments move between releases, so they are taken by name."""
    signature, is_shrink = inspect.signature(original), name.endswith("shrink")

    def kernel(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        slots, stacks = (
            given["lora_indices_tensor"],
            given.get("lora_a_weights", given.get("lora_b_weights")),
        )
        if name.startswith("sgmv"):
            slots = slots.repeat_interleave(given["seq_len_tensor"])
        x, out, first = (
            given["inputs"],
            given["output_tensor"],
            given.get("slice_offset", given.get("offset_start", 0)),
        )
        is_fused = not isinstance(stacks, torch.Tensor)  # all slices of a layer in one call
        for index, stack in enumerate(stacks if is_fused else [stacks]):
            source = x[index] if is_fused and not is_shrink else x
            target = out[index] if is_fused and is_shrink else out[:, first : first + stack.shape[-2]]
            first += stack.shape[-2]
            for slot in set(slots.tolist()) - {-1}:
                rows = torch.where(slots == slot)[0]
                weight = stack[slot].flatten(0, -2)
                product = source[rows].to(weight.dtype).float() @ weight.float().t() * given.get("scaling", 1)
                kept = target[rows] if given.get("add_inputs", True) else 0
                target[rows] = product.to(out.dtype) + kept

    return kernel
