"""An adapter's image settings, as arguments for the served processor, where the model can take the result."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from typing import Any

from vllm_lora_compat.engine.compat import folder_symbols
from vllm_lora_compat.refusal import Findings, list_names

IMAGES = "image_processor"
SIZES = {"size", "min_pixels", "max_pixels"}  # each overrides the others
_OF_THE_TOWER = ("patch_size", "merge_size")
_NORMALISING = {"do_normalize", "do_rescale", "rescale_factor", "image_mean", "image_std"}
_NO_SETTINGS = ("_type", "_class", "auto_map", "device", "data_format", "return_tensors", "disable_grouping")


def image_arguments(
    renderer: Any, saved: Mapping[str, Mapping[str, Any]], findings: Findings
) -> dict[str, object]:
    """Whatever differs and is not returned is named in a warning."""
    if not saved or renderer.mm_processor is None:
        return {}
    config, processor = renderer.model_config.multimodal_config, renderer.mm_processor.info.get_hf_processor()
    chosen, arguments = named_in(config.mm_processor_kwargs), {}
    for name, own in saved.items():
        if (part := getattr(processor, name, None)) is None:
            continue
        differing = {key: own[key] for key in _differing(own, part) - chosen}
        if name == IMAGES:
            on_device = _NORMALISING if folder_symbols.NORMALISES_ON_DEVICE.of(config) else ()
            usable = (key for key in differing if key not in on_device and not key.endswith(_OF_THE_TOWER))
            arguments = {key: differing[key] for key in usable if key in _takes(part)}
            arguments = arguments if _keeps_shapes(part, arguments) else {}
        if left := sorted(differing.keys() - (arguments if name == IMAGES else ())):
            findings.warnings.append(
                f"the settings of its {name.replace('_', ' ')} are not applied ({list_names(left)}). "
                "Serve a copy of the base model that has its processor's files."
            )
    return arguments


def named_in(arguments: Mapping[str, Any] | None) -> set[str]:
    """The settings that a server's or a request's own arguments decide."""
    names = {*(arguments or ()), *((arguments or {}).get("images_kwargs") or ())}
    return names | SIZES if names & SIZES else names


def _takes(part: Any) -> set[str]:
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def _differing(own: Mapping[str, Any], part: Any) -> set[str]:
    served = json.loads(part.to_json_string())
    if isinstance(size := served.get("size"), dict) and "max_pixels" in _takes(part):  # its earlier spelling
        served = served | {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    known = (key for key in own if key in served or key in _takes(part))
    return {
        key
        for key in known
        if own[key] is not None and own[key] != served.get(key) and not key.endswith(_NO_SETTINGS)
    }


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
