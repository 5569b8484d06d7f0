"""Lets vLLM 0.7.2 import Qwen2.5-VL with transformers 4.49.0."""

from importlib.resources import files
from typing import Any

from vllm_lora_compat.engine import package

_CLASS = "Qwen2_5_VLImageProcessor"
PLACE = f"transformers.models.qwen2_5_vl:{_CLASS}"


def is_needed() -> bool:
    source = files(package.NAME) / "model_executor" / "models" / "qwen2_5_vl.py"
    return source.is_file() and _CLASS in source.read_text("utf-8") and package.find(PLACE) is None


def image_processor(_missing: None) -> Any:
    # transformers dropped the class because it was a copy of this one.
    return package.find("transformers:Qwen2VLImageProcessor")
