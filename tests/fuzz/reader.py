"""A fuzz target: any key or config must be read, or refused by name. Run it with `scripts/nox -s fuzz`."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris
import torch  # noqa: F401 - imported here, so that it is not instrumented

with atheris.instrument_imports(include=["vllm_lora_compat"]):
    from vllm_lora_compat.adapter import fields, files
    from vllm_lora_compat.adapter.config import parse_config
    from vllm_lora_compat.adapter.keys import parse_key
    from vllm_lora_compat.mappers.trainer_prefixes import clean_key
    from vllm_lora_compat.refusal import AdapterRefused, Findings

FIELDS = sorted(fields.KNOWN)
FOLDER = tempfile.TemporaryDirectory()


def value(data, depth=0):
    choice = data.ConsumeIntInRange(0, 6 if depth < 3 else 4)
    if choice == 5:
        return [value(data, depth + 1) for _ in range(data.ConsumeIntInRange(0, 3))]
    if choice == 6:
        return {data.ConsumeUnicode(24): value(data, depth + 1) for _ in range(data.ConsumeIntInRange(0, 3))}
    scalars = (
        type(None),
        data.ConsumeBool,
        data.ConsumeFloat,
        lambda: data.ConsumeInt(9),
        lambda: data.ConsumeUnicode(24),
    )
    return scalars[choice]()


def one_input(raw):
    data = atheris.FuzzedDataProvider(raw)
    text = clean_key(data.ConsumeUnicode(data.ConsumeIntInRange(0, 80)))[0]
    key = parse_key(text)
    drawn = {data.PickValueInList(FIELDS): value(data) for _ in range(data.ConsumeIntInRange(0, 3))}
    content = json.dumps({"r": 4, "lora_alpha": 8} | drawn).encode() if data.ConsumeBool() or drawn else raw
    Path(FOLDER.name, files.CONFIG).write_bytes(content)
    with contextlib.suppress(AdapterRefused):
        config = parse_config(files.read_config(Path(FOLDER.name)), Findings())
        module = key.module if key else text
        assert config.rank_of(module) >= 0 and abs(config.scale_of(module)) < 2**63


if __name__ == "__main__":
    atheris.Setup([*sys.argv, f"-artifact_prefix={tempfile.gettempdir()}/"], one_input)
    atheris.Fuzz()
