"""What the engine's LoRA layers hold and run. These functions run in the engine's process."""

import collections
from unittest import mock

import torch

from tests.support import in_engine


def _manager():
    return in_engine.model_runner().lora_manager._adapter_manager


def _kernels():
    wrappers = getattr(_manager(), "punica_wrapper_mapping", None)
    return next(iter(wrappers.values())) if wrappers else _manager().punica_wrapper


def ranks():
    """Of each linear layer that vLLM wrapped, and 0 for a block of experts."""
    layers = _manager().modules.items()
    return {
        name: 0 if name.endswith(".experts") else layer.lora_b_stacked[0].shape[-1] for name, layer in layers
    }


def slots():
    return _manager().lora_slots


def _one_step(prompt, adapter):
    in_engine.generate([{"prompt_token_ids": prompt}], [adapter], {"max_tokens": 1})


def engine_calls(prompt, adapter):
    """In one eager step: the shrinks of vLLM's kernels on linear layers, and the slices that they cover."""
    counts, kernels = collections.Counter(), type(_kernels())
    usual = kernels.add_shrink

    def shrink(self, y, x, factors, *args, **kwargs):
        counts.update(calls=1, slices=len(factors))
        return usual(self, y, x, factors, *args, **kwargs)

    with mock.patch.object(kernels, "add_shrink", shrink):
        _one_step(prompt, adapter)
    return counts["calls"], counts["slices"]


def own_slices():
    """The layers that have the plugin's kernels, and the slices that those cover."""
    kernels = _manager().lora_compat.kernels.in_use().values()
    return len(kernels), sum(len(each.shape.widths) for each in kernels)


def batch_invariance():
    return {each.shape.is_batch_invariant for each in _manager().lora_compat.kernels.in_use().values()}


def launches(prompt, adapter):
    """Of each Triton kernel for LoRA, ours or vLLM's, in one step."""
    from triton.runtime import interpreter, jit

    launcher, launch = (
        (jit.JITFunction, "run") if torch.cuda.is_available() else (interpreter.GridExecutor, "__call__")
    )
    counts, usual = collections.Counter(), getattr(launcher, launch)

    def run(kernel, *args, **kwargs):
        if "lora" in kernel.fn.__module__:
            counts[kernel.fn.__name__] += 1
        return usual(kernel, *args, **kwargs)

    with mock.patch.object(launcher, launch, run):
        _one_step(prompt, adapter)
    return counts


def sorts_on_the_device(prompt, adapter):
    """How often a changed batch has vLLM prepare its kernels' metadata where they run, which waits."""
    on_device = (_kernels().token_mapping_meta, _kernels().prompt_mapping_meta)
    cls = type(on_device[0])
    with mock.patch.object(cls, "prepare_tensors", autospec=True, side_effect=cls.prepare_tensors) as prepare:
        _one_step(prompt, adapter)
    assert prepare.call_count == 2
    return sum(call.args[0] is metadata for call in prepare.call_args_list for metadata in on_device)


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
        _one_step(prompt, adapter)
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
