"""vLLM keys its caches on an adapter's id, name or path, none of which has to change with the weights."""

import hashlib
from collections import Counter


class Salts:
    """The first version under a name gets no salt, so its hashes stay those that routers predict.

    That cannot hold for a cache that outlives the process, where no one knows what came first.
    """

    def __init__(self, is_lasting: bool = False) -> None:
        self._is_lasting = is_lasting
        self._by_id: dict[int, tuple[str, str, str]] = {}  # the last name and digest, and their salt
        self._first: dict[str, str] = {}  # digests, by name
        # Requests that follow an update fill one version's blocks with the next one's weights.
        self._changes: Counter[str] = Counter()

    def of(self, name: str, lora_id: int, digest: str, is_update: bool = False) -> str:
        """Engines that load the same bytes in the same order get the same salts."""
        if (last := self._by_id.get(lora_id)) and last[:2] == (name, digest):
            return last[2]
        self._changes[name] += is_update if self._is_lasting else last is not None
        is_first = self._first.setdefault(name, digest) == digest and not self._changes[name]
        salt = hashlib.sha256(ascii((name, self._changes[name], digest)).encode()).hexdigest()[:32]
        self._by_id[lora_id] = name, digest, "" if is_first and not self._is_lasting else salt
        return self._by_id[lora_id][2]

    def knows(self, lora_id: int) -> bool:
        return lora_id in self._by_id
