"""Why a release cannot adapt some part of a model. `check` gives the same answers without an engine."""

from vllm_lora_compat import settings
from vllm_lora_compat.engine.compat import releases
from vllm_lora_compat.refusal import MERGE_OR_PARTIAL, AdapterRefused, Code


def unsupported(cause: str) -> AdapterRefused:
    return AdapterRefused(Code.UNSUPPORTED_LAYER, cause, MERGE_OR_PARTIAL)


def prompt_obstacle(has_patch: bool, generates: bool = True) -> AdapterRefused | None:
    if not has_patch:
        cause = "this engine cannot serve virtual tokens or activated LoRA"
        remedy = (
            f"Serve it on vLLM {releases.FIRST_WITH_PROMPTS} or later, with all of the plugin's patches on."
        )
        return AdapterRefused(Code.UNSUPPORTED_METHOD, cause, remedy)
    cause = "virtual tokens and activated LoRA are served only for generation"
    return (
        None
        if generates
        else AdapterRefused(Code.UNSUPPORTED_METHOD, cause, "Serve it with --runner generate.")
    )


NO_TOWERS = AdapterRefused(
    Code.TOWER,
    "this vLLM release cannot apply adapters to towers",
    f"Upgrade to vLLM {releases.FIRST_WITH_TOWERS} or later, "
    f"or set {settings.MODE}=partial to serve the language part alone.",
)
NO_ENCODER_ROUTING = AdapterRefused(
    Code.TOWER,
    "this layer sees the encoder's rows, which this engine cannot match to requests",
    f"Serve it on vLLM {releases.FIRST_PROBED} or later, without data parallelism. Or: {MERGE_OR_PARTIAL}",
)
TOWERS_OFF = AdapterRefused(Code.NO_ROOM, "towers are not switched on", f"Set {settings.RESERVE}=tower.")
NO_EXPERTS = AdapterRefused(
    Code.UNSUPPORTED_LAYER,
    "this vLLM release cannot adapt experts",
    f"Upgrade to vLLM {releases.FIRST_WITH_EXPERTS} or later. Or: {MERGE_OR_PARTIAL}",
)
SHARDED_SAMPLING = AdapterRefused(
    Code.UNSUPPORTED_LAYER,
    "sampling is sharded over the workers",
    "Restart without --enable-batch-sharded-sampling.",
)
SPLIT_TOKENS = AdapterRefused(
    Code.UNSUPPORTED_LAYER,
    "under sequence parallelism this layer may see only some of the tokens",
    f"Restart without --enable-expert-parallel. Or: {MERGE_OR_PARTIAL}",
)
# https://github.com/vllm-project/vllm/issues/48974
ABSORBED = AdapterRefused(
    Code.UNSUPPORTED_LAYER,
    "vLLM's latent attention does not apply adapters to this layer",
    f"Restart with VLLM_MLA_DISABLE=1, which takes a larger KV cache. Or: {MERGE_OR_PARTIAL}",
)
