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
# By model type: the modules whose weights mlx-lm's loader changes under the same name. No file shows it.
_RESCALED = {"falcon_h1": "."} | dict.fromkeys(
    ("baichuan_m1", "bailing_moe", "bailing_moe_linear"), "lm_head"
)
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
    if own.get("alpha", rank) != rank and "num_layers" not in values:
        cause = "an early mlx-lm wrote it, which may have multiplied its scale by alpha / rank"
        remedy = "Set lora_parameters.scale to the scale that it was trained with, and remove alpha."
        raise AdapterRefused(Code.AMBIGUOUS, cause, remedy)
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


def check_base(model_type: str, module: str) -> None:
    if model_type in _RESCALED and re.search(_RESCALED[model_type], module):
        cause = "mlx-lm rescales this model's weights as it loads them, and trained the adapter on those"
        raise AdapterRefused(Code.UNSUPPORTED_LAYER, cause, "Serve it with mlx-lm.")


FORMAT = Format(
    (CONFIG, _WEIGHTS), lambda folder: (folder / _WEIGHTS).is_file(), _read_config, _read_weights, "mlx-lm"
)
