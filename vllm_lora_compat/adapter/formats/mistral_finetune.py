"""The `consolidated` folder of a mistral-finetune checkpoint."""

import re
from pathlib import Path

from torch import Tensor

from vllm_lora_compat.adapter.config import number, whole
from vllm_lora_compat.adapter.formats.format import Format
from vllm_lora_compat.adapter.readers import JsonObject, read_json, read_tensors
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

_CONFIG, _WEIGHTS = "params.json", "lora.safetensors"
_REMEDY = f"Put the {_CONFIG} that mistral-finetune wrote beside {_WEIGHTS}."
_NAMES = (
    (r"^(?=layers\.)", "model."),
    (r"\.attention\.w([qkvo])\.", r".self_attn.\1_proj."),
    (r"\.feed_forward\.w1\.", ".mlp.gate_proj."),
    (r"\.feed_forward\.w2\.", ".mlp.down_proj."),
    (r"\.feed_forward\.w3\.", ".mlp.up_proj."),
    (r"\.feed_forward\.(?=experts|gate)", ".block_sparse_moe."),
)


def _params(folder: Path) -> JsonObject:
    values = read_json(folder / _CONFIG) if (folder / _CONFIG).is_file() else None
    if not isinstance(values, dict) or not isinstance(values.get("lora"), dict) or "head_dim" not in values:
        cause = f"it is mistral-finetune's, and no {_CONFIG} gives its scale (lora) and row order (head_dim)"
        raise AdapterRefused(Code.BAD_CONFIG, cause, _REMEDY)
    return values


def _read_config(folder: Path) -> object:
    own = _params(folder)["lora"]
    rank = whole("lora.rank", own.get("rank"), least=1)
    return {"r": rank, "lora_alpha": rank * number("lora.scaling", own.get("scaling"))}


def _read_weights(folder: Path) -> dict[str, Tensor]:
    head, tensors = whole("head_dim", _params(folder)["head_dim"], least=2), {}
    for key, tensor in read_tensors(folder / _WEIGHTS).items():
        # Mistral rotates neighbouring rows together, and transformers the two halves of a head.
        if re.search(r"\.attention\.w[qk]\.(?!lora_A)", key):
            if head % 2 or not tensor.ndim or len(tensor) % head:
                cause = f"{printable(key)} is not made of heads of {head} rows"
                raise AdapterRefused(Code.WRONG_SHAPE, cause, _REMEDY)
            tensor = tensor.unflatten(0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)
        for old, new in _NAMES:
            key = re.sub(old, new, key)
        if key in tensors:
            raise AdapterRefused(Code.AMBIGUOUS, f"{printable(key)} is saved under two names", "Keep one.")
        tensors[key] = tensor
    return tensors


FORMAT = Format(
    (_CONFIG, _WEIGHTS),
    lambda folder: (folder / _WEIGHTS).is_file(),
    _read_config,
    _read_weights,
    "mistral-finetune",
)
