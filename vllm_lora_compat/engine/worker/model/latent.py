"""Finds the latent attention layers whose use of `kv_b_proj` the plugin can follow."""

from collections.abc import Iterator

from torch import nn

from vllm_lora_compat.engine.compat import symbols
from vllm_lora_compat.engine.compat.symbol import code_of
from vllm_lora_compat.engine.process import this_process
from vllm_lora_compat.engine.worker.model.describe import LiveModel

_LAYER = "kv_b_proj"


def find_attentions(live: LiveModel) -> None:
    """Before the engine wraps the model."""
    deployment = live.deployment
    absorbed = [each for each in live.description.modules.values() if deployment.absorbs(each.name)]
    for module in absorbed:
        module.is_absorbed = True
    if (
        not absorbed
        or not this_process.exact_mode_has("latent-attention")
        or deployment.features.splits_cache
    ):
        return
    by_layer = {id(getattr(each, _LAYER)): each for each in _usual_attentions(live.model)}
    for module in absorbed:
        if attention := by_layer.get(id(live.modules[module.name])):
            live.attentions[module.name] = attention


def _usual_attentions(model: nn.Module) -> Iterator[nn.Module]:
    """Those that use the layer only in vLLM's common code. Some backends read its weight in a kernel."""
    common = (symbols.LATENT_ATTENTION.get(), symbols.LATENT_PROMPTS.get())
    for attention in filter(symbols.LATENT_ATTENTION.is_class_of, model.modules()):
        classes = (cls for each in (attention, attention.impl) for cls in type(each).__mro__)
        methods = (code for cls in classes if cls not in common for code in code_of(cls))
        has_own_use = any(_LAYER in code.co_names for code in methods if code.co_name != "__init__")
        if isinstance(attention.impl, common[1]) and not (has_own_use or attention.impl.is_sparse):
            yield attention
