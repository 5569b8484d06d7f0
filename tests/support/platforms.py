"""Changes that other platforms make to a model, made here inside a real engine's process."""

import re

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import in_engine

KEPT = ("input_size", "output_size", "tp_size", "tp_rank", "skip_bias_add", "return_bias", "gather_output")
KEPT += ("input_is_parallel", "reduce_results", "input_size_per_partition", "output_size_per_partition")
KEPT += ("output_sizes", "output_partition_sizes")


class Runner(nn.Module):
    """As on TPU, where every module's name begins with `vllm_model.`."""

    def __init__(self, model):
        super().__init__()
        self.vllm_model = model

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self._modules["vllm_model"], name)

    def forward(self, *args, **kwargs):
        return self.vllm_model(*args, **kwargs)


class ForeignLinear(nn.Module):
    """Not one of vLLM's classes, and with no `weight`: its kernel is transposed and out of torch's sight."""

    def __init__(self, layer):
        super().__init__()
        vars(self).update({name: getattr(layer, name) for name in KEPT if hasattr(layer, name)})
        self.kernel = layer.weight.detach().t().numpy().copy()
        self.bias = layer.bias

    @property
    def quant_method(self):
        return self  # vLLM's LoRA layers call `quant_method.apply`

    def _get_quant_method(self):
        return self

    def apply(self, _layer, x, bias=None):
        return x @ torch.from_numpy(self.kernel) + (0 if bias is None else bias)

    def forward(self, x):
        output = self.apply(self, x, self.bias)
        return (output, None) if getattr(self, "return_bias", True) else output


def _around_wrapping(before):
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    usual = LRUCacheWorkerLoRAManager.create_lora_manager

    def create(self, model, *args, **kwargs):
        before(model)
        runner = Runner(model)
        runner.lora_manager = None  # some releases want it declared
        for name in dir(model):  # vLLM looks for these without calling `__getattr__`
            if not name.startswith("_") and re.search("lora|_modules$|_mapping$|moe", name):
                vars(runner).update({} if hasattr(nn.Module, name) else {name: getattr(model, name)})
        usual(self, runner, *args, **kwargs)
        model.lora_manager = runner.lora_manager
        return model

    LRUCacheWorkerLoRAManager.create_lora_manager = create


def put_in_a_runner(substituted):
    """vLLM's LoRA manager sees only the runner, and layers named `substituted` that it cannot wrap."""

    def substitute(model):
        for module in list(model.modules()):
            if hasattr(module, substituted):
                setattr(module, substituted, ForeignLinear(getattr(module, substituted)))

    _around_wrapping(substitute)


def add_a_linear_layer_without_sizes():
    """vLLM leaves it alone, and the plugin cannot describe it."""
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    usual = LRUCacheWorkerLoRAManager.create_lora_manager

    def create(self, model, *args, **kwargs):
        model.unusual = type("LinearBase", (nn.Module,), {})()
        return usual(self, model, *args, **kwargs)

    LRUCacheWorkerLoRAManager.create_lora_manager = create


def substitute_base_layers(leaves):
    """Under vLLM's LoRA layers, once they are built."""
    for name, layer in in_engine.model_runner().lora_manager._adapter_manager.modules.items():
        if name.endswith(leaves):
            layer.base_layer = ForeignLinear(layer.base_layer)


def replace_module(suffix):
    """With a copy of the class that vLLM built, and so without the plugin's layers."""
    model = in_engine.model_runner().model
    name, old = next((name, module) for name, module in model.named_modules() if name.endswith(suffix))
    new = object.__new__(type(old).__bases__[1])
    vars(new).update(vars(old) | {"_modules": {}})
    setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], new)


class _NoWrites(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        assert not operator._schema.is_mutable, f"{operator} updates a tensor in place"
        return operator(*args, **kwargs or {})


def forbid_updates_in_place():
    """As on TPU: the platform says so, each step makes new index tensors, and a slot layer may not write."""
    from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.platforms import current_platform

    from vllm_lora_compat.engine.worker.attach.mixins import Stack

    update, forward = PunicaWrapperBase._update_base_metadata, Stack.forward

    def update_anew(self, *args, **kwargs):
        self._token_lora_indices = self._token_lora_indices.clone()
        self._sampler_indices = self._sampler_indices.clone()
        update(self, *args, **kwargs)

    def forward_without_writes(self, *args, **kwargs):
        with _NoWrites():
            return forward(self, *args, **kwargs)

    def returning(kernel):
        def call(self, y, *args, **kwargs):
            kernel(self, y := y.clone(), *args, **kwargs)
            return y

        return call

    for name in ("add_lora_linear", "add_lora_embedding", "add_lora_logits"):
        setattr(PunicaWrapperCPU, name, returning(getattr(PunicaWrapperCPU, name)))
    type(current_platform).can_update_inplace = classmethod(lambda _cls: False)
    PunicaWrapperBase._update_base_metadata, Stack.forward = update_anew, forward_without_writes
