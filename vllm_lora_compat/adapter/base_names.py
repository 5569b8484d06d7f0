"""Whether two names stand for one base model."""

import re
from pathlib import Path

_QUANTISED = re.compile(
    r"([-_.](unsloth|bnb|[248]-?bit|awq|gptq|int[48]|n?fp[48]|w\d+a\d+|quantized|dynamic))+$"
)


def is_same_model(first: str, second: str) -> bool:
    """Whoever published or quantised it, and wherever it was downloaded to."""

    def name(model: str) -> str:
        cached = re.search(r"models--[^/]+?--([^/]+)", model)
        return _QUANTISED.sub("", (cached[1] if cached else Path(model).name).lower())

    return name(first) == name(second)
