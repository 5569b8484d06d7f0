"""Whether a saved module's tensors have the shapes that a module of the served model needs."""

from dataclasses import replace

from torch import Tensor

from vllm_lora_compat.adapter.saved import SavedModule
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.plan.description import Kind, TargetModule
from vllm_lora_compat.plan.resolve.names import WRONG_BASE
from vllm_lora_compat.refusal import MERGE, MERGE_OR_PARTIAL, AdapterRefused, Code

TABLES = (Kind.EMBEDDING, Kind.HEAD)
CLASSIFIERS = (Kind.CLASSIFIER, Kind.DIGITS)


def saved_rows(saved: SavedModule) -> int | None:
    """The length of the weight's first axis, as the saved tensors imply it."""
    if saved.weight is not None and saved.weight.ndim:
        return len(saved.weight)
    if saved.a is not None and saved.b is not None:
        return saved.a.shape[1] if saved.is_embedding else len(saved.b)
    vectors = (each for each in (saved.bias, saved.output_scale) if each is not None and each.ndim)
    return next(map(len, vectors), None)


def as_out_by_in(saved: SavedModule) -> SavedModule:
    """For a module whose whole weight is saved as [in, out]. PEFT never transposes the factors."""
    copied, base = (
        w.t() if w is not None and w.ndim == 2 else w for w in (saved.copied_weight, saved.base_weight)
    )
    return replace(saved, copied_weight=copied, base_weight=base)


def with_rows(saved: SavedModule, order: Tensor) -> SavedModule:
    """For a linear layer whose outputs the engine keeps in another order."""
    by_output = ("b", "b_bias", "magnitude", "copied_weight", "base_weight", "bias", "output_scale")
    held = {name: getattr(saved, name) for name in by_output}
    return replace(saved, **{name: tensor[order] for name, tensor in held.items() if tensor is not None})


def fit(saved: SavedModule, target: TargetModule) -> TargetModule:
    rows = saved_rows(saved)
    target = target.sized(rows or 0)
    module, shape = target.module, target.shape
    if module.kind is Kind.EXPERTS:
        cause = "whole expert weights cannot be replaced for one adapter"
        raise AdapterRefused(Code.UNSUPPORTED_LAYER, cause, MERGE_OR_PARTIAL)
    # The number of tokens or labels is the adapter's to choose, and is checked later.
    if rows and (module.is_token_table or module.kind in CLASSIFIERS):
        shape = (rows, *shape[1:])
    if rows and rows != shape[0] and is_in_head(module.name):
        cause = (
            f"has {rows} outputs, and this engine cannot vary this head's from the base model's {shape[0]}"
        )
        raise AdapterRefused(
            Code.CLASSIFIER, cause, f"Serve a base model whose head has {rows}. Or: {MERGE}."
        )
    _check_kind(saved, target)
    outputs, inputs = shape[::-1][:2] if module.kind is Kind.EMBEDDING else (shape[0], shape[-1])
    wanted = {
        "weight": (saved.weight, shape),
        "bias": (saved.bias, shape[:1]),
        "its scale on outputs": (saved.output_scale, (outputs,)),
        "its scale on inputs": (saved.input_scale, (inputs,)),
        "lora_B.bias": (saved.b_bias, (outputs,)),
        "trainable_tokens_delta": (saved.token_rows, (len(saved.token_ids), shape[-1])),
    }
    if saved.a is not None and module.kind is not Kind.OTHER:
        wanted["lora_A"] = (saved.a, (len(saved.a), inputs))
        wanted["lora_B"] = (saved.b, (outputs, len(saved.a)))
        wanted["lora_magnitude_vector"] = (saved.magnitude, (outputs,))
    for label, (tensor, needed) in wanted.items():
        if tensor is not None and tuple(tensor.shape) != needed:
            cause = f"{label} has shape {list(tensor.shape)}, but the served model needs {list(needed)}"
            raise AdapterRefused(Code.WRONG_SHAPE, cause, WRONG_BASE)
    return target


def _check_kind(saved: SavedModule, target: TargetModule) -> None:
    kind = target.module.kind
    on_inputs, on_outputs = saved.input_scale is not None, saved.output_scale is not None
    if kind not in (Kind.LINEAR, Kind.CLASSIFIER) and (on_inputs or (on_outputs and kind is not Kind.HEAD)):
        cause = f"this kind of layer ({kind.value}) cannot be scaled for one adapter"
        raise AdapterRefused(Code.UNSUPPORTED_LAYER, cause, MERGE_OR_PARTIAL)
    if saved.token_rows is not None and kind not in TABLES:
        part = "token rows"
    elif saved.a is not None and (kind is Kind.NORM or saved.is_embedding != (kind is Kind.EMBEDDING)):
        part = "embedding factors" if saved.is_embedding else "linear factors"
    elif saved.bias is not None and kind is Kind.EMBEDDING:
        part = "a bias"
    else:
        return
    if kind is not Kind.OTHER:
        raise AdapterRefused(
            Code.WRONG_SHAPE,
            f"has {part}, but the served module is of another kind ({kind.value})",
            WRONG_BASE,
        )
