"""What the engine's LoRA layers hold and run. These functions run in the engine's process."""

import collections

import torch

from tests.support import in_engine


def _manager():
    return in_engine.model_runner().lora_manager._adapter_manager


def ranks():
    """Of each linear layer that vLLM wrapped, and 0 for a block of experts."""
    layers = _manager().modules.items()
    return {
        name: 0 if name.endswith(".experts") else layer.lora_b_stacked[0].shape[-1] for name, layer in layers
    }


def slots():
    return _manager().lora_slots


def kernel_calls(prompt, adapter):
    """In one step: the shrinks, which a GPU launches once for each, and the slices that they cover."""
    counts, kernels = collections.Counter(), type(next(iter(_manager().punica_wrapper_mapping.values())))
    usual = kernels.add_shrink

    def shrink(self, y, x, factors, *args, **kwargs):
        counts.update(calls=1, slices=len(factors))
        return usual(self, y, x, factors, *args, **kwargs)

    kernels.add_shrink = shrink
    try:
        in_engine.generate([{"prompt_token_ids": prompt}], [adapter], {"max_tokens": 1})
    finally:
        kernels.add_shrink = usual
    return counts["calls"], counts["slices"]


def operators(prompt, adapter):
    """Those of the model and its head, in one step."""
    model, counts = in_engine.model_runner().model, collections.Counter()

    def counted(usual):
        def call(*args, **kwargs):
            with torch.profiler.profile() as profile:
                result = usual(*args, **kwargs)
            counts.update({event.key: event.count for event in profile.key_averages() if "::" in event.key})
            return result

        return call

    model.forward, model.compute_logits = counted(model.forward), counted(model.compute_logits)
    try:
        in_engine.generate([{"prompt_token_ids": prompt}], [adapter], {"max_tokens": 1})
    finally:
        del model.forward, model.compute_logits
    return counts


def experts_take_lora():
    configs = (vars(module).get("moe_config") for module in in_engine.model_runner().model.modules())
    return {config.is_lora_enabled for config in configs if config}


def replaced_rows():
    """The shape of the room for each replaced weight."""
    return [tuple(each.shape) for name, each in _manager().model.named_buffers() if name.endswith(".rows")]


def load_as_verl(path):
    """It names the weight of each linear layer as if vLLM had wrapped the layer."""
    from safetensors.torch import load_file

    weights = load_file(f"{path}/model.safetensors").items()
    chosen = ((name, weight) for name, weight in weights if ".mlp." in name)
    in_engine.model_runner().model.load_weights(
        (n.replace("_proj.", "_proj.base_layer."), w) for n, w in chosen
    )
