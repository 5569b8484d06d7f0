"""What was saved beside an adapter but comes from the base model when it is served."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

_QUANTISED = re.compile(
    r"([-_.](unsloth|bnb|[248]-?bit|awq|gptq|int[48]|n?fp[48]|w\d+a\d+|quantized|dynamic))+$"
)
_IMAGE_SETTINGS = ("size", "min_pixels", "max_pixels", "patch_size", "crop_size", "image_mean", "image_std")


def is_same_model(first: str, second: str) -> bool:
    """Whoever published or quantised it, and wherever it was downloaded to."""

    def name(model: str) -> str:
        cached = re.search(r"models--[^/]+?--([^/]+)", model)
        return _QUANTISED.sub("", (cached[1] if cached else Path(model).name).lower())

    return name(first) == name(second)


def warnings_for(adapter: Path, base: Path) -> Iterator[str]:
    ours, theirs = _settings(adapter), _settings(base)
    remedies = {
        "chat template": "Pass the adapter's with --chat-template.",
        "end token": "Send its id in stop_token_ids.",
        "image settings": "Pass the adapter's with --mm-processor-kwargs.",
    }
    for what, remedy in remedies.items():
        own, served = ours[what], theirs[what]
        if isinstance(own, dict) and isinstance(served, dict) and what == "image settings":
            own, served = ({key: each[key] for key in own.keys() & served.keys()} for each in (own, served))
        if own and own != served:
            yield f"The {what} saved with the adapter is not the base model's, which vLLM uses. {remedy}"


def _settings(folder: Path) -> dict[str, object]:
    tokenizer = _json(folder / "tokenizer_config.json")
    template = _json(folder / "chat_template.json").get("chat_template") or tokenizer.get("chat_template")
    with contextlib.suppress(OSError, ValueError):
        template = (folder / "chat_template.jinja").read_text("utf-8-sig")
    end = tokenizer.get("eos_token")
    images = _json(folder / "preprocessor_config.json") or _json(folder / "processor_config.json").get(
        "image_processor"
    )
    return {
        "chat template": template.strip() if isinstance(template, str) else template,
        "end token": end.get("content") if isinstance(end, dict) else end,
        "image settings": {key: images[key] for key in _IMAGE_SETTINGS if key in images}
        if isinstance(images, dict)
        else {},
    }


def _json(path: Path) -> dict[str, object]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
