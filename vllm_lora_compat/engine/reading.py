"""Reads an adapter from wherever the engine would."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.adapter import files, pickles
from vllm_lora_compat.adapter.hub import HubId
from vllm_lora_compat.adapter.saved import Adapter, read_folder, read_memory
from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.mappers.embeddings import INPUT_NAMES, OUTPUT_NAMES
from vllm_lora_compat.mappers.trainer_prefixes import clean_key
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import LoRARequest

# As vLLM, verl and Unsloth name them.
_TENSOR_FIELDS = ("_lora_tensors", "lora_tensors")
_CONFIG_FIELDS = ("_peft_config", "peft_config", "lora_config")


def path_of(request: LoRARequest) -> str:
    return str(request.lora_path or symbols.REQUEST_OLD_PATH.of(request, ""))


def ticket_for(request: LoRARequest) -> str:
    """Loads with one ticket are one load. A load in place always reads the files itself."""
    return (
        uuid.uuid4().hex if symbols.LOAD_INPLACE.of(request) else f"{request.lora_int_id}:{path_of(request)}"
    )


def is_in_memory(request: LoRARequest) -> bool:
    return _field(request, _TENSOR_FIELDS) is not None


def _field(request: LoRARequest, names: tuple[str, ...]) -> Any:
    return next((value for name in names if (value := getattr(request, name, None)) is not None), None)


def stamp_of(request: LoRARequest) -> str:
    """For an adapter that another loader read. Without local files, every load counts as new weights."""
    is_local = not is_in_memory(request) and path_of(request)
    return (is_local and files.stamp(Path(path_of(request)).expanduser())) or uuid.uuid4().hex


def config_of(request: LoRARequest) -> object:
    if is_in_memory(request):
        return _field(request, _CONFIG_FIELDS)
    return files.read_config(folder_of(request.lora_name, path_of(request), is_needed=True))


def read_request(request: LoRARequest, findings: Findings, trusts: Callable[[str], bool]) -> Adapter:
    if is_in_memory(request):
        tensors = _field(request, _TENSOR_FIELDS)
        return replace(read_memory(config_of(request), tensors, clean_key, findings), stamp=stamp_of(request))
    with pickles.trusting(trusts(path_of(request))):
        return read_path(path_of(request), findings, request.lora_name)


def read_path(path: str, findings: Findings, name: str = "") -> Adapter:
    folder = folder_of(name or path, path, is_needed=True)
    if not has_engine_tables(folder):
        return read_folder(folder, clean_key, findings)
    pickles.check(files.find(folder, files.NEW_EMBEDDINGS))  # the engine's loader will read it
    adapter = read_folder(folder, clean_key, findings, files.NEW_EMBEDDINGS)
    tables = INPUT_NAMES | OUTPUT_NAMES
    adapter.has_engine_tables = True
    adapter.modules = [module for module in adapter.modules if module.name.rpartition(".")[2] not in tables]
    return adapter


def folder_of(name: str, path: str, is_needed: bool = False) -> Path:
    """Downloads the adapter if `path` is a Hub id.

    A trainer that hands tensors to the workers gives its requests a made-up word as their path. So an id
    without an owner is downloaded only where the weights are needed. Otherwise only the cache is asked.
    """
    try:
        hub_id = HubId.parse(path)
        if hub_id and "/" not in hub_id.repository and not is_needed:
            folder = hub_id.cached() or Path(path)
        else:
            folder = _download(path) or Path(symbols.ADAPTER_PATH.get()(path))
    except Exception as error:  # the hubs' errors have no common class
        cause = f"{printable(path)} is not a folder, and downloading it failed ({printable(error)})"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Check the path or the Hub id.") from None
    try:
        is_file, is_folder = folder.is_file(), folder.is_dir()
    except OSError as error:
        cause = f"{printable(path)} cannot be opened ({error.strerror})"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Check the path, and who may read it.") from None
    if is_file:
        cause = f"{printable(path)} is a file"
        raise AdapterRefused(Code.NOT_FOUND, cause, f"Give the folder that holds {files.CONFIG}.")
    if not is_folder:
        # The API server looks for these words to answer 404.
        cause = f"Loading lora {printable(name)} failed: No adapter found for {printable(path)}"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Check the path or the Hub id.")
    return folder


def _download(path: str) -> Path | None:
    """The engine knows neither subfolders nor revisions. None for any other id, and one that is not there."""
    if (hub_id := HubId.parse(path)) and (hub_id.subfolder or hub_id.revision):
        try:
            return hub_id.download(files.names())
        except Exception as error:  # it may as well have been meant as a path
            logger.warning("The Hub did not give %s: %s", printable(path), printable(error))
    return None


def has_engine_tables(folder: Path) -> bool:
    """Old engines have their own way to add tokens, and load the tables of an adapter that uses it."""
    return files.find(folder, files.NEW_EMBEDDINGS) is not None and symbols.EXTRA_VOCABULARY.exists()
