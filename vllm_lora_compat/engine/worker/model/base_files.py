"""Where the engine found the base model's files. It is settled as they load: a branch may move later."""

from __future__ import annotations

import inspect
from pathlib import Path

from vllm_lora_compat.engine.compat.package import Function
from vllm_lora_compat.engine.deployment import Deployment
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.plan.base_weights.checkpoint import Files

_MISTRALS_OWN = "consolidated"  # these name and order their rows as no PEFT adapter does
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def prepare_weights(original: Function) -> Function:
    def prepare(*args: object, **kwargs: object) -> object:
        folder, paths, *_ = result = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if not given.get("subfolder"):  # which holds a second model, such as an audio encoder
            usable = (path for path in map(Path, paths) if not path.name.startswith(_MISTRALS_OWN))
            this_process.base_files[given["model_name_or_path"]] = Files(Path(folder), tuple(usable))
        return result

    return prepare


def files_of(deployment: Deployment) -> Files | None:
    if not (name := deployment.checkpoint):
        return None
    if Path(name).exists():
        return this_process.base_files.get(name) or Files(Path(name))
    files, options = this_process.base_files.get(name), deployment.checkpoint_options
    if files is None:
        if (folder := _cached(name, (*_WEIGHTS, "config.json"), **options)) is None:
            return None
        files = Files(folder)
    # With --download-dir, the config is in the usual cache. A snapshot is named for its commit.
    return Files(files.folder, files.weights, _cached(name, ("config.json",), revision=files.folder.name))


def _cached(repository: str, names: tuple[str, ...], **options: object) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # the engine brings it

    look_up: Function = try_to_load_from_cache
    try:
        found = [look_up(repository, name, **options) for name in names]
    except ValueError:  # not a Hub id, like an address in object storage
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
