"""For current releases: vLLM's own CPU platform, with PyTorch for the kernels that the CUDA wheel lacks."""

import os

KERNELS_SETTING = "CPU_ENGINE_LORA_KERNELS"  # "triton" runs the GPU's LoRA kernels in Triton's interpreter


def prepare():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    return {
        "vllm._cpu_ops": attention,
        "vllm.platforms.cpu": lora_kernels,
        "vllm.model_executor.custom_op": pytorch_forms,
        "vllm.model_executor.layers.fused_moe.experts.triton_moe": experts,
        "vllm.model_executor.kernels.linear": four_bit_weights,
    }


def attention(ops):
    import paged_attention
    import torch

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = paged_attention.store
    ops.cpu_attention_with_kv_cache = paged_attention.attend
    torch.ops._C.compute_slot_mapping_kernel_impl = paged_attention.map_slots
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None


def lora_kernels(cpu):
    usual = cpu.CpuPlatform.get_punica_wrapper
    on_gpu = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    cpu.CpuPlatform.get_punica_wrapper = staticmethod(
        lambda: on_gpu if os.environ.get(KERNELS_SETTING) == "triton" else usual()
    )


def pytorch_forms(custom_op):
    import torch

    custom_op.CustomOp.enabled = classmethod(lambda _cls: False)
    # Layers look these up when they are built, and then use their PyTorch form.
    for name in ("gelu_quick", "gelu_new", "gelu_fast", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, name, None)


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

    class Interpreted(kernels.TritonW4A16LinearKernel):
        can_implement = classmethod(lambda _cls, _config: (True, None))
        get_min_capability = classmethod(lambda _cls: -1)

    kernels._POSSIBLE_KERNELS[kernels.PlatformEnum.CPU] = [Interpreted]
