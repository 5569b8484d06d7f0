"""Tells tower and connector modules by name, for when there is no model to ask."""

import re

_TOWER = re.compile(r"(^|\.)(visual|(vision|audio)_\w+|\w*projector|\w*connector|resampler|mlp1|vpm)(\.|$)")


def is_in_tower(module: str) -> bool:
    return bool(_TOWER.search(module))
