"""What sentence-transformers does after the model: pooling, then layers on the pooled vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_lora_compat.adapter import limits, readers
from vllm_lora_compat.adapter.extras.documents import Documents, value_of
from vllm_lora_compat.adapter.extras.text import TOKENIZER_CONFIG
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, list_names, printable

SETTINGS = "config_sentence_transformers.json"
LAST_TOKEN = "lasttoken"
WHOLE_TEXTS = ("--no-enable-chunked-prefill", "--no-enable-prefix-caching")
_MERGE = "Merge the adapter, and serve that with sentence-transformers."
_POOLED = "sentence_embedding"
# In the order that they are joined, with the flags that releases before 6 saved.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    LAST_TOKEN: LAST_TOKEN,
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Softplus")
Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sentences:
    modes: tuple[str, ...]
    pools_prompt: bool
    layers: tuple[Layer, ...]  # without the last normalisation, which a request may switch
    normalises: bool
    width: int  # 0 unless the library cuts the vector short
    longest: int  # tokens; 0 if the folder does not say

    @property
    def needs_whole_texts(self) -> bool:
        return self.modes != (LAST_TOKEN,)


def pool(tokens: Tensor, modes: Sequence[str], skipped: int) -> Tensor:
    """One text's vector. The first `skipped` tokens are its prompt."""
    skipped = min(skipped, len(tokens) - 1)
    rows, parts = tokens[skipped:], []
    for mode in modes:
        if mode in ("cls", LAST_TOKEN):
            parts.append(rows[0 if mode == "cls" else -1].float())
        elif mode == "max":
            parts.append(rows.amax(0).float())
        elif mode == "weightedmean":
            weights = torch.arange(skipped + 1, len(tokens) + 1, device=rows.device, dtype=torch.float32)
            parts.append(weights @ rows.float() / weights.sum())
        else:
            parts.append(rows.sum(0, dtype=torch.float32) / len(rows) ** (1 if mode == "mean" else 0.5))
    return torch.cat(parts)


def normalise(vector: Tensor) -> Tensor:
    return functional.normalize(vector, dim=-1)


def activation_named(name: str) -> Layer:
    """Nothing that a folder names is imported."""
    package, _, leaf = name.rpartition(".")
    if package in ("", "torch.nn") or package.startswith("torch.nn.modules."):
        if leaf == "Softmax":
            return lambda scores: scores.softmax(-1) if scores.shape[-1] > 1 else scores.sigmoid()
        if leaf in _ACTIVATIONS:
            module: Layer = getattr(torch.nn, leaf)()
            return module
    raise _unserved(f"names the activation {printable(name)}, which is not one of {', '.join(_ACTIVATIONS)}")


def are_alike(own: Sequence[Any], base: Sequence[Any]) -> bool:
    """By modules.json alone, so False wherever a layer has weights."""
    return "Dense" not in kinds_of(own) and kinds_of(own) == kinds_of(base)


def kinds_of(modules: Sequence[Any]) -> list[str]:
    names = (value_of(each, "type", str) if isinstance(each, dict) else "" for each in modules)
    return [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in names]


def read_sentences(folder: Path, modules: Sequence[Any], hidden: int) -> Sentences | None:
    """None where the model's own output is the answer, as in a CrossEncoder."""
    kinds = kinds_of(modules)
    if kinds in ([], ["Transformer"]):
        return None
    limits.check("the number of sentence-transformers modules", len(kinds), limits.SENTENCE_MODULES)
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}:
        raise _unserved(f"has the modules {list_names(kinds)}; only Pooling, Dense and Normalize are served")
    pooling = _config(_inside(folder, modules[1]))
    modes = _modes(pooling)
    layers, width = [], hidden * len(modes)
    normalises = kinds[-1] == "Normalize"
    for kind, module in zip(kinds[2 : len(kinds) - normalises], modules[2:], strict=False):
        if kind == "Dense":
            layer, width = _dense(_inside(folder, module), width)
            layers.append(layer)
        elif kind == "Normalize":
            layers.append(normalise)
    documents = Documents(folder, Findings())
    longest = value_of(documents.fields("sentence_bert_config.json"), "max_seq_length", int)
    longest = longest or value_of(documents.fields(TOKENIZER_CONFIG), "model_max_length", int)
    cut = value_of(documents.fields(SETTINGS), "truncate_dim", int)
    pools_prompt = pooling.get("include_prompt") is not False
    return Sentences(modes, pools_prompt, tuple(layers), normalises, max(cut, 0), max(longest, 0))


def _modes(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if len(modes) > len(_MODES) or not set(modes) <= _MODES.keys():
        raise _unserved(f"pools by {printable(named)}, which is not known")
    return modes


def _dense(folder: Path, width: int) -> tuple[Layer, int]:
    config, name = _config(folder), printable(folder.name)
    if any(config.get(f"module_{end}_name") not in (None, _POOLED) for end in ("input", "output")):
        raise _unserved(f"applies {name} to something other than the pooled vector")
    if (path := readers.find(folder, ("model.safetensors", "pytorch_model.bin"))) is None:
        raise AdapterRefused(Code.NOT_FOUND, f"{name} has no model.safetensors", "Copy the whole folder.")
    tensors = {key: tensor.to(torch.float32, copy=True) for key, tensor in readers.read_tensors(path).items()}
    outputs, has_residual = value_of(config, "out_features", int), bool(config.get("use_residual"))
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, width)}
    shapes |= {"linear.bias": (outputs,)} if config.get("bias", True) else {}
    shapes |= {"residual.weight": (outputs, width)} if has_residual and outputs != width else {}
    if {key: tuple(tensor.shape) for key, tensor in tensors.items()} != shapes:
        cause = f"the tensors of {name} do not fit its config and a vector of {width} values"
        raise AdapterRefused(Code.WRONG_SHAPE, cause, "Check that this is the model it was trained on.")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise AdapterRefused(Code.NOT_FINITE, f"{name} holds NaN or infinity", "Use an earlier checkpoint.")
    activation = activation_named(value_of(config, "activation_function", str) or "Tanh")

    def apply(vector: Tensor) -> Tensor:
        output = activation(functional.linear(vector, tensors["linear.weight"], tensors.get("linear.bias")))
        if not has_residual:
            return output
        return output + (vector if outputs == width else tensors["residual.weight"] @ vector)

    return apply, outputs


def _inside(folder: Path, module: dict[str, Any]) -> Path:
    name = value_of(module, "path", str)
    if name not in {path.name for path in folder.iterdir()}:
        cause = f"modules.json names {printable(name)}, which is not in the folder"
        raise AdapterRefused(Code.NOT_FOUND, cause, "Copy the whole folder, with the folders inside it.")
    return folder / name


def _config(folder: Path) -> dict[str, Any]:
    if not isinstance(config := readers.read_json(folder / "config.json"), dict):
        cause = f"the config.json of {printable(folder.name)} is not a JSON object"
        raise AdapterRefused(Code.BAD_CONFIG, cause, "Correct the file, or copy it again.")
    return config


def _unserved(cause: str) -> AdapterRefused:
    return AdapterRefused(Code.SIDE_FILE, f"its folder {cause}", _MERGE)
