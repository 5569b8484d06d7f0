"""The folder that `mlx_lm.lora` writes."""

import re
from pathlib import Path

from torch import Tensor

from vllm_lora_compat.adapter.config import number, whole
from vllm_lora_compat.adapter.formats.format import Format
from vllm_lora_compat.adapter.formats.peft_folder import CONFIG
from vllm_lora_compat.adapter.readers import read_json, read_tensors
from vllm_lora_compat.refusal import AdapterRefused, Code, list_names, printable

_WEIGHTS = "adapters.safetensors"
_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EMBEDDING = re.compile(r"(embed|\bw[tp]e)\w*\.\w+$")
_FUSE = "Fuse it with mlx_lm.fuse --dequantize, and serve that model."


def _read_config(folder: Path) -> object:
    values = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    if not isinstance(values, dict) or not isinstance(own := values.get("lora_parameters"), dict):
        cause = f"it is mlx-lm's, and no {CONFIG} with lora_parameters gives its scale"
        raise AdapterRefused(Code.BAD_CONFIG, cause, f"Put the one that mlx-lm wrote beside {_WEIGHTS}.")
    if (kind := values.get("fine_tune_type", "dora" if values.get("use_dora") else "lora")) not in (
        "lora",
        "dora",
    ):
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, f"its fine_tune_type is {printable(kind)}", _FUSE)
    rank = whole("lora_parameters.rank", own.get("rank"), least=1)
    return {
        "r": rank,
        "lora_alpha": rank * number("lora_parameters.scale", own.get("scale")),
        "use_dora": kind == "dora",
        "base_model_name_or_path": values.get("model"),
    }


def _read_weights(folder: Path) -> dict[str, Tensor]:
    tensors, saved = dict[str, Tensor](), read_tensors(folder / _WEIGHTS)
    # On an embedding, mlx-lm also changes a tied head, and DoRA's norms run along the other axis.
    if others := [k for k, v in saved.items() if v.ndim > 2 or _EMBEDDING.search(k)]:
        cause = f"{list_names(others)}: mlx-lm's factors on embeddings and experts are not served"
        raise AdapterRefused(Code.UNSUPPORTED_LAYER, cause, _FUSE)
    for key, tensor in saved.items():
        module, _, part = key.rpartition(".")
        tensors |= {f"{module}.{_PARTS[part]}": tensor.t().contiguous()} if part in _PARTS else {key: tensor}
    return tensors


FORMAT = Format(
    (CONFIG, _WEIGHTS), lambda folder: (folder / _WEIGHTS).is_file(), _read_config, _read_weights, "mlx-lm"
)
