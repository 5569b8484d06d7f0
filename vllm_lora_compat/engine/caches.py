"""Keeps the prefix and encoder caches from answering with an adapter's earlier weights.

The engine keys them on the adapter's id, name or path, none of which has to change with the weights.
"""

import copy
import uuid
from typing import Any

from vllm_lora_compat.engine.package import logger


class Salts:
    """The first weights under a name get no salt, so their hashes stay those that routers predict."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[str, str]] = {}  # the stamp and its salt
        self._first: dict[str, str | None] = {}  # stamps by name; None once an id has changed its weights

    def of(self, request: Any, stamp: str) -> str:
        known = self._by_id.get(request.lora_int_id)
        if known and known[0] == stamp:
            return known[1]
        if known:
            self._first[request.lora_name] = None
        salt = "" if self._first.setdefault(request.lora_name, stamp) == stamp else uuid.uuid4().hex
        self._by_id[request.lora_int_id] = (stamp, salt)
        return salt


def salt_request(core: Any, request: Any, salt: str) -> None:
    """For the current engine generation, before the scheduler sees the request."""
    if not hasattr(request, "cache_salt"):
        _reset_once(core, salt)
        return
    request.cache_salt = f"{request.cache_salt or ''}:{salt}"
    for feature in getattr(request, "mm_features", None) or ():
        if getattr(feature, "mm_hash", None) not in (None, feature.identifier):  # encoded for this adapter
            feature.identifier = f"{salt}:{feature.identifier}"
    if getattr(request, "block_hashes", None):
        request.block_hashes.clear()
        if hasattr(request, "update_block_hashes"):
            request.update_block_hashes()
        else:
            request.block_hashes.extend(request.get_hash_new_full_blocks())


def _reset_once(core: Any, salt: str) -> None:
    """0.8 has no salts. Its cache can be emptied only while no request runs."""
    done: set[str] = vars(core).setdefault("_lora_compat_reset_for", set())
    if salt not in done and core.scheduler.reset_prefix_cache():
        done.add(salt)
    elif salt not in done:
        logger.warning("An adapter's weights changed, but the prefix cache is in use and cannot be emptied.")


def salt_sequences(engine: Any, request_id: str, salt: str) -> None:
    """For the first generation, where a sequence's own copy of the adapter's id goes into its hashes."""
    newest = (scheduler.waiting[-1] for scheduler in engine.scheduler if scheduler.waiting)
    for group in (group for group in newest if group.request_id == request_id):
        for sequence in group.get_seqs():
            sequence.lora_request = copy.copy(group.lora_request)
            sequence.lora_request.lora_int_id = int(salt[:15], 16)
