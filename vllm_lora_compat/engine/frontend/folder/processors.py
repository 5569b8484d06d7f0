"""An adapter's image settings, as arguments for the served processor, where the model can take the result."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from typing import Any

from vllm_lora_compat.adapter.extras import media
from vllm_lora_compat.adapter.readers import JsonObject
from vllm_lora_compat.engine.compat import folder_symbols
from vllm_lora_compat.engine.frontend.folder.profile import Profile
from vllm_lora_compat.engine.frontend.folder.served import Served

_OF_THE_TOWER = ("patch_size", "merge_size")
_NORMALISING = {"do_normalize", "do_rescale", "rescale_factor", "image_mean", "image_std"}


def read(profile: Profile, saved: Mapping[str, media.Settings], served: Served) -> None:
    """A setting that differs and cannot be applied fails the requests that hold its medium."""
    if not saved or (processor := served.processor()) is None:
        return
    config = served.config.multimodal_config
    for medium, own in saved.items():
        if (part := getattr(processor, media.PARTS[medium], None)) is None:
            continue
        differing = _differing(own.values, part) - media.named_in(config.mm_processor_kwargs)
        if differing and own == served.extras.processors.get(medium):
            continue  # a copy, of which the processor has changed something as it loaded
        if medium == media.IMAGE:
            on_device = _NORMALISING if folder_symbols.NORMALISES_ON_DEVICE.of(config) else ()
            usable = (key for key in differing if key not in on_device and not key.endswith(_OF_THE_TOWER))
            arguments = {key: own.values[key] for key in usable if key in _takes(part)}
            profile.image_arguments = arguments if _keeps_shapes(part, arguments) else {}
            differing -= profile.image_arguments.keys()
        if differing:
            profile.faults[medium] = own.refusal(medium, differing)


def _takes(part: object) -> set[str]:
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def _differing(own: JsonObject, part: Any) -> set[str]:
    served = json.loads(part.to_json_string())
    if isinstance(size := served.get("size"), dict) and "max_pixels" in _takes(part):  # its earlier spelling
        served = served | {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    return {key for key in own if (key in served or key in _takes(part)) and own[key] != served.get(key)}


def _keeps_shapes(part: Any, arguments: Mapping[str, object]) -> bool:
    """A tower may fail inside the step on another size. It takes any along axes that vary with the image."""
    if not arguments or max(_numbers(arguments), default=0) > 16 * max(_numbers(part.to_dict()), default=0):
        return not arguments
    image = importlib.import_module("PIL.Image")
    pictures = [image.new("RGB", size) for size in ((96, 64), (700, 1000))]
    try:
        usual, own = (
            [part(images=[each], return_tensors="pt", **more)["pixel_values"].shape for each in pictures]
            for more in ({}, arguments)
        )
    except Exception:  # a value that the processor rejects
        return False
    fixed = [axis for axis in range(1, len(usual[0])) if usual[0][axis] == usual[1][axis]]
    return all(len(shape) == len(usual[0]) and all(shape[a] == usual[0][a] for a in fixed) for shape in own)


def _numbers(value: object) -> list[float]:
    if isinstance(value, Mapping | list | tuple):
        return [
            n for each in (value.values() if isinstance(value, Mapping) else value) for n in _numbers(each)
        ]
    return [value] if isinstance(value, int | float) else []
