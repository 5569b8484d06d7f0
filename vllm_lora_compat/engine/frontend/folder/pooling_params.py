"""What the plugin notes in a pooling request's `extra_kwargs`, which stay with it as far as the worker."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_lora_compat.adapter.extras.inputs import Unanswerable
from vllm_lora_compat.adapter.readers import JsonObject
from vllm_lora_compat.engine.frontend.folder.profile import Profile
from vllm_lora_compat.engine.frontend.folder.templates import rejection
from vllm_lora_compat.refusal import Code

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import PoolingParams

INPUT_TYPE = "input_type"  # the one that users give
MODES, SKIPPED, IS_RAW = "lora_compat_modes", "lora_compat_skipped", "lora_compat_is_raw"
DIMENSIONS, USE_ACTIVATION = "lora_compat_dimensions", "lora_compat_use_activation"
IS_UNCUT = "lora_compat_is_uncut"  # the request would rather fail than be cut


def notes_of(params: PoolingParams) -> JsonObject:
    return params.extra_kwargs or {}


def noted(params: PoolingParams, notes: dict[str, object]) -> PoolingParams:
    """A copy, since a batch shares its parameters."""
    params = params.clone()
    params.extra_kwargs = notes_of(params) | notes
    return params


def refused(profile: Profile, cause: Unanswerable | str, code: Code = Code.SIDE_FILE) -> Exception:
    subject = f"[lora-compat:{code.value}] Adapter '{profile.name}'"
    return rejection(f"{subject} cannot answer this request as it was trained: {cause}.")


def with_defaults(params: PoolingParams, profile: Profile) -> PoolingParams:
    """Before the engine fills in the base model's, and holds `dimensions` to that model's."""
    own = profile.pooling.sentences
    if own is None or not hasattr(params, "use_activation") or MODES in notes_of(params):
        return params
    given, dimensions = params.use_activation, params.dimensions
    if params.task == "embed":
        if dimensions is not None and not 0 < dimensions <= own.outputs:
            raise refused(profile, f"dimensions is {dimensions}, and its vectors have {own.outputs} values")
        params = noted(
            params, {MODES: list(own.modules.modes), DIMENSIONS: dimensions, USE_ACTIVATION: given}
        )
        params.dimensions = None
    else:
        params = params.clone()
    params.use_activation = own.modules.normalises if given is None else given
    return params
