"""Attention over a cache of [block, kv head, place in block, head size]."""

from itertools import pairwise

import torch


def store(key, value, key_cache, value_cache, slots, *_, **__):
    slots, block_size = slots[: len(key)], key_cache.shape[2]
    is_real = slots >= 0
    blocks, places = slots[is_real] // block_size, slots[is_real] % block_size
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, places] = new[is_real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    block_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    window = options["sliding_window"]
    window = window[0] + 1 if isinstance(window, tuple) else window  # earlier: tokens to the left and right
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        past = torch.arange(length)
        keys, values = (
            cache[blocks[past // block_size].long(), :, past % block_size].repeat_interleave(group, 1).float()
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * options["scale"]
        if cap := options["softcap"]:
            scores = cap * (scores / cap).tanh()
        back = past[length - (end - start) :, None] - past
        hidden = (back < 0) & bool(options["causal"])
        if window > 0:
            hidden |= back.abs() >= window
        if (slopes := options["alibi_slopes"]) is not None:
            scores = scores - slopes[:, None, None] * back
        scores = scores.masked_fill(hidden, -torch.inf)
        if (sinks := options["s_aux"]) is not None:  # one more key, whose value is zero
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, end - start, 1)], -1)
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


def map_slots(query_start_loc, positions, block_table, slots, block_size):
    request = torch.repeat_interleave(query_start_loc.diff().long())
    at = positions[: len(request)]
    slots[: len(request)] = block_table[request, at // block_size] * block_size + at % block_size


def attend_latent(output, query, cache, scale, block_table, seq_lens):
    """One token for each request, over a cache of [block, place in block, latent and rotary parts]."""
    for index, (blocks, length) in enumerate(zip(block_table, seq_lens.tolist(), strict=False)):
        past = cache[blocks.long()].flatten(0, 1)[:length].float()
        weights = (query[index].float() @ past.t() * scale).softmax(-1)
        output[index] = weights @ past[:, : output.shape[-1]]
