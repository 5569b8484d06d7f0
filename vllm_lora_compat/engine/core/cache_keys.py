"""Keeps the prefix and encoder caches from answering with an adapter's earlier weights.

The engine keys them on the adapter's id, name or path, none of which has to change with the weights.
"""

from __future__ import annotations

import copy
import hashlib
from typing import TYPE_CHECKING

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.refusal import AdapterRefused, Code

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import EngineCore, Request, V0Engine


def keep_encodings_apart(request: Request) -> None:
    """With tower LoRA off, the engine gives all adapters one encoding of an image."""
    adapter = request.lora_request
    assert adapter is not None
    key = hashlib.sha256(repr((adapter.lora_name, adapter.lora_path)).encode()).hexdigest()
    shared = [each for each in request.mm_features or () if each.mm_hash in (None, each.identifier)]
    for feature in shared:
        feature.mm_hash, feature.identifier = feature.identifier, f"{key}:{feature.identifier}"
    if shared:
        hash_blocks_again(request)


def salt_request(core: EngineCore, request: Request, salt: str) -> None:
    """For the current engine generation, before the scheduler sees the request."""
    if not symbols.CACHE_SALT.name_on(request):
        return
    if own := getattr(request, "lora_compat_keys", None):  # its first blocks are still the base model's
        request.lora_compat_keys = (*own, salt)  # type: ignore[attr-defined]
    else:
        request.cache_salt = f"{request.cache_salt or ''}:{salt}"
    for feature in symbols.MM_FEATURES.of(request) or ():
        if symbols.MM_HASH.of(feature) not in (None, feature.identifier):  # encoded for this adapter
            feature.identifier = f"{salt}:{feature.identifier}"
    hash_blocks_again(request)


def salt_waiting(core: EngineCore, lora_id: int, salt: str) -> None:
    """Those that have not begun will run on the new weights. The engine tracks images by their hashes."""
    for request in symbols.UNFINISHED.of(core.scheduler).values():
        is_new = not (
            request.num_computed_tokens or request.num_output_tokens or symbols.MM_FEATURES.of(request)
        )
        is_its = request.lora_request and request.lora_request.lora_int_id == lora_id
        if is_new and is_its and not request.is_finished() and symbols.CACHE_SALT.name_on(request):
            salt_request(core, request, salt)


def hash_blocks_again(request: Request) -> None:
    if symbols.BLOCK_HASHES.of(request):
        request.block_hashes.clear()
        if symbols.UPDATE_BLOCK_HASHES.name_on(request):
            request.update_block_hashes()
        else:
            request.block_hashes.extend(symbols.NEW_BLOCK_HASHES.of(request)())


def empty_once(core: EngineCore, request: Request, salt: str) -> None:
    """0.8 has no salts. Its cache can be emptied only while no request runs."""
    done = this_process.verdicts_of(core).salts.emptied_for
    if symbols.CACHE_SALT.name_on(request) or salt in done:
        return
    if (
        symbols.WHOLE_CONFIG.of(core.model_executor).cache_config.enable_prefix_caching
        and not core.scheduler.reset_prefix_cache()
    ):
        cause = "the prefix cache has blocks of its id's earlier weights, and other requests are using it"
        remedy = "Load it under a new name and id, or ask again when no request is running."
        raise AdapterRefused(Code.AMBIGUOUS, cause, remedy, getattr(request.lora_request, "lora_name", ""))
    done.add(salt)


def salt_sequences(engine: V0Engine, request_id: str, salt: str) -> None:
    """For the first generation, where a sequence's own copy of the adapter's id goes into its hashes."""
    newest = (scheduler.waiting[-1] for scheduler in engine.scheduler if scheduler.waiting)
    for group in (group for group in newest if group.request_id == request_id):
        for sequence in group.get_seqs():
            sequence.lora_request = copy.copy(group.lora_request)
            sequence.lora_request.lora_int_id = int(salt[:15], 16)
