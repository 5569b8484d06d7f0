"""For current releases: vLLM's own CPU platform, with PyTorch for the kernels that the CUDA wheel lacks."""

import os
import sys
import types

import as_gpu

KERNELS_SETTING = "CPU_ENGINE_LORA_KERNELS"  # "triton" runs the GPU's LoRA kernels in Triton's interpreter


def prepare(release):
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    actions = {
        "vllm.platforms": cpu_platform,
        "vllm._cpu_ops": attention,
        "vllm.platforms.cpu": lora_kernels,
        "vllm.model_executor.custom_op": pytorch_forms,
        "vllm.model_executor.layers.fused_moe.experts.triton_moe": experts,
        "vllm.model_executor.kernels.linear": four_bit_weights,
    }
    if release < (0, 34):
        actions["vllm._custom_ops"] = attention
        actions["vllm.v1.worker.cpu_worker"] = small_cache
        actions["vllm.lora.ops.torch_ops.lora_ops"] = as_gpu.skipping_rows_without_adapter
    if release < (0, 11):
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "all"  # what "nobind" was called
        actions["vllm._custom_ops"] = as_gpu.decoding
        actions["vllm.v1.attention.backends.cpu_attn"] = chunked_prompts
    return actions


def cpu_platform(platforms):
    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cpu.CpuPlatform"


def small_cache(worker):
    worker.CPUWorker.determine_available_memory = lambda _self: 2**25


def attention(ops):
    import paged_attention
    import torch

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = paged_attention.store
    ops.cpu_attention_with_kv_cache = paged_attention.attend
    torch.ops._C.compute_slot_mapping_kernel_impl = paged_attention.map_slots
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None


def chunked_prompts(backend):
    """The backend imports Intel's extension for this one kernel. Nothing else may find it."""
    import gpu_kernels

    kernels = types.SimpleNamespace(flash_attn_varlen_func=gpu_kernels.cached_prompt_attention)
    modules, name = types.SimpleNamespace(PagedAttention=kernels), "intel_extension_for_pytorch"
    extension = {
        name: types.SimpleNamespace(llm=types.SimpleNamespace(modules=modules)),
        f"{name}.llm.modules": modules,
    }
    usual = backend.TorchSDPABackendImpl.forward

    def forward(*args, **kwargs):
        sys.modules.update(extension)
        try:
            return usual(*args, **kwargs)
        finally:
            for module in extension:
                del sys.modules[module]

    backend.TorchSDPABackendImpl.forward = forward


def lora_kernels(cpu):
    usual = cpu.CpuPlatform.get_punica_wrapper
    on_gpu = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    cpu.CpuPlatform.get_punica_wrapper = staticmethod(
        lambda: on_gpu if os.environ.get(KERNELS_SETTING) == "triton" else usual()
    )


def pytorch_forms(custom_op):
    custom_op.CustomOp.enabled = classmethod(lambda _cls: False)
    as_gpu.declare_activations()


def experts(triton_moe):
    import expert_routing
    import torch

    triton_moe.TritonExperts._supports_current_device = staticmethod(lambda: True)
    triton_moe.ops.moe_align_block_size = expert_routing.align
    triton_moe.ops.moe_lora_align_block_size = expert_routing.align_by_adapter
    triton_moe.ops.moe_sum = lambda parts, out, *_: torch.sum(parts, 1, out=out)
    torch.ops._C.silu_and_mul = expert_routing.silu_and_mul


def four_bit_weights(kernels):
    """The GPU's Triton kernel, interpreted, so that vLLM's own code unpacks the checkpoint."""

    if not hasattr(kernels, "TritonW4A16LinearKernel"):
        return

    class Interpreted(kernels.TritonW4A16LinearKernel):
        can_implement = classmethod(lambda _cls, _config: (True, None))
        get_min_capability = classmethod(lambda _cls: -1)

    kernels._POSSIBLE_KERNELS[kernels.PlatformEnum.CPU] = [Interpreted]
