"""A front end's profiles. Each is read before the workers load the adapter, and kept if they accept it."""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_lora_compat import settings
from vllm_lora_compat.adapter import extras
from vllm_lora_compat.adapter.extras import documents, media
from vllm_lora_compat.adapter.extras.differences import ONLY_WEIGHTS
from vllm_lora_compat.adapter.extras.documents import Documents
from vllm_lora_compat.engine import reading
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.frontend.folder.keyed_executor import KeyedExecutor
from vllm_lora_compat.engine.frontend.folder.profile import ANY, BASE, Profile
from vllm_lora_compat.engine.frontend.folder.served import Served
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest

_MOST_ENDS = 64  # half of the stop tokens that vLLM takes for a request
_readers = KeyedExecutor("lora-compat-folder")


class Store(abc.ABC):
    def __init__(self, served: Served) -> None:
        self.served = served
        self._by_id: dict[int, Profile] = {}
        self._paths: dict[int, str] = {}
        self._reads: dict[str, Future[Profile]] = {}  # in progress, by ticket

    @abc.abstractmethod
    def _fill(self, profile: Profile, saved: extras.Extras, files: Documents, findings: Findings) -> None:
        """Raises a refusal for what touches every request."""

    def find(self, request: LoRARequest | None, again: bool = False) -> Profile:
        """`again` is for an adapter that the workers are about to be asked for. Raises a refusal."""
        if request is None:
            return BASE
        known = None if again else self._settled(request)
        return known or self._read(request) or self._by_id.get(request.lora_int_id, BASE)

    async def find_async(self, request: LoRARequest | None, again: bool = False) -> Profile:
        """Calls for one load share a read, and a folder that stalls holds one thread, which is its own."""
        if request is None:
            return BASE
        if not again and (known := self._settled(request)):
            return known
        if (read := self._reads.get(ticket := reading.ticket_for(request))) is None:
            read = self._reads[ticket] = _readers.submit(
                reading.path_of(request), lambda: self.find(request, True)
            )
            read.add_done_callback(lambda _: self._reads.pop(ticket))
        try:
            return await asyncio.shield(asyncio.wrap_future(read))
        except AdapterRefused as refusal:
            raise refusal.copy() from None

    def keep(self, request: LoRARequest, profile: Profile, is_new: bool) -> Profile:
        """It follows the weights, which the workers keep for an id in use whichever folder is named."""
        if is_new or request.lora_int_id not in self._by_id:
            if is_new and profile is BASE and not reading.is_in_memory(request):
                profile = _unseen(request)
            self._by_id[request.lora_int_id] = profile
            self._log(request, profile)
        self._paths[request.lora_int_id] = reading.path_of(request)
        return self._by_id[request.lora_int_id]

    def is_in_doubt(self, request: LoRARequest) -> bool:
        """Its id has another folder's weights, which the workers may or may not still hold."""
        return request.lora_int_id in self._by_id and not (self._settled(request) or request.load_inplace)

    def keep_only(self, lora_ids: Collection[int]) -> None:
        self._by_id = {lora_id: self._by_id[lora_id] for lora_id in lora_ids if lora_id in self._by_id}
        self._paths = {lora_id: self._paths[lora_id] for lora_id in self._by_id}

    def _settled(self, request: LoRARequest) -> Profile | None:
        is_known = self._paths.get(request.lora_int_id) == reading.path_of(request)
        return (
            self._by_id.get(request.lora_int_id)
            if is_known and not symbols.LOAD_INPLACE.of(request)
            else None
        )

    def _log(self, request: LoRARequest, profile: Profile) -> None:
        name = printable(request.lora_name)
        if summary := profile.summary():
            logger.info("Adapter '%s' brings its own %s.", name, summary)
        while profile.unlogged_warnings:
            logger.warning("Adapter '%s': %s", name, profile.unlogged_warnings.pop(0))
        for cause in dict.fromkeys(fault.cause for fault in profile.faults.values()):
            logger.warning("Adapter '%s': some requests will be refused, as %s.", name, cause)

    def _read(self, request: LoRARequest) -> Profile | None:
        if reading.is_in_memory(request):
            return BASE
        try:
            folder = reading.folder_of(request.lora_name, reading.path_of(request))
        except AdapterRefused:
            return None  # the workers say why, unless they still hold it
        try:
            return self.read_folder(folder, request.lora_name)
        except AdapterRefused as refusal:
            raise refusal.of(request.lora_name) from None
        except OSError as error:
            cause = f"its folder cannot be read ({printable(error)})"
            raise AdapterRefused(Code.BAD_FILE, cause, "Load it again.", request.lora_name) from None

    def read_folder(self, folder: Path, name: str) -> Profile:
        """Raises a refusal."""
        findings, profile = Findings(), Profile(printable(name))
        saved = extras.read_extras(folder, findings)
        if fault := saved.faults.get(extras.GENERATION if self.served.generates else extras.POOLING):
            documents.refuse(fault, findings)
        profile.faults = {kind: fault for kind, fault in saved.faults.items() if kind in media.PARTS}
        self._fill(profile, saved, Documents(folder, Findings()), findings)
        if settings.mode() == "partial":
            findings.warnings += dict.fromkeys(f"left out: {each.cause}" for each in profile.faults.values())
            profile.faults = {}
        profile.unlogged_warnings = findings.warnings
        return profile


def _unseen(request: LoRARequest) -> Profile:
    """The workers have just read a folder that this process cannot."""
    remedy = f"Let the API server read that path too. {ONLY_WEIGHTS}"
    refusal = AdapterRefused(Code.NOT_FOUND, "the front end cannot see its folder", remedy)
    profile = Profile(printable(request.lora_name))
    if settings.mode() == "partial":
        profile.unlogged_warnings.append(f"{refusal.cause}, so only its weights apply")
    else:
        profile.faults[ANY] = refusal
    return profile


def end_ids(
    saved: extras.Extras, named: int | None, usual: Collection[object], rows: int, findings: Findings
) -> tuple[int, ...]:
    """Those that the engine would not stop at by itself. `named` is the id of the tokenizer's end token."""
    ends = {*saved.end_ids, *([] if named is None else [named])} - set(usual)
    # The sampler indexes logits by these. The trainer's library never meets one without a row either.
    found = tuple(end for end in ends if 0 <= end < rows)
    if len(found) < len(ends) or (saved.end_token and named is None):
        findings.warnings.append("its end token is not in the model's vocabulary, so no answer can hold it")
    if len(found) > _MOST_ENDS:
        cause = f"it names {len(found)} end tokens, and the limit is {_MOST_ENDS}"
        remedy = "Shorten eos_token_id in its generation_config.json."
        documents.refuse(AdapterRefused(Code.SIDE_FILE, cause, remedy), findings)
    return found[:_MOST_ENDS]
