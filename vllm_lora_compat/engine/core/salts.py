"""vLLM keys its caches on an adapter's id, name or path, none of which has to change with the weights."""

import hashlib
from collections import Counter


class Salts:
    """The first version under a name gets no salt, so its hashes stay those that routers predict."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[str, str, str]] = {}  # the last name and digest, and their salt
        self._first: dict[str, str] = {}  # digests, by name
        # In a paused engine, running requests fill one version's blocks with the next one's weights.
        self._changes: Counter[str] = Counter()

    def of(self, name: str, lora_id: int, digest: str) -> str:
        """Engines that load the same bytes in the same order get the same salts."""
        if (last := self._by_id.get(lora_id)) and last[:2] == (name, digest):
            return last[2]
        self._changes[name] += last is not None
        is_first = self._first.setdefault(name, digest) == digest and not self._changes[name]
        key = ascii((name, self._changes[name], digest)).encode()
        self._by_id[lora_id] = name, digest, "" if is_first else hashlib.sha256(key).hexdigest()[:32]
        return self._by_id[lora_id][2]

    def knows(self, lora_id: int) -> bool:
        return lora_id in self._by_id
