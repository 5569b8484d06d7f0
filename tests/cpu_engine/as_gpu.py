"""For old releases, whose CPU executor has no LoRA: their GPU worker, with its tensors on the CPU."""

import importlib
import os
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import installed

CACHED_TOKENS = 8192
LORA_KERNELS = [
    f"{kind}_{step}" for kind in ("bgmv", "sgmv") for step in ("shrink", "expand", "expand_slice")
]


def prepare(release):
    os.environ.update(installed.settings(VLLM_ATTENTION_BACKEND="XFORMERS", VLLM_USE_V1="0"))
    compiled = installed.module("vllm._C")
    sys.modules[compiled] = types.ModuleType(compiled)  # the real one needs the GPU driver
    sys.modules["vllm.cumem_allocator"] = None
    # outlines imports this for 0.5.4. The package of that name is now an unrelated placeholder.
    sys.modules["pyairports.airports"] = types.SimpleNamespace(AIRPORT_LIST=[])
    kernels = [f"vllm.lora.ops.{folder}{name}" for folder in ("", "triton_ops.") for name in LORA_KERNELS]
    return {
        "vllm.platforms": partial(platform, release=release),
        "vllm.utils": memory,
        "vllm.config": device,
        "vllm.worker.worker": worker,
        "vllm.worker.cache_engine": cache,
        "vllm.executor.multiproc_gpu_executor": several_workers,
        "vllm.executor.mp_distributed_executor": several_workers,
        "vllm.distributed.parallel_state": plain_collectives,
        "vllm.lora.punica": index_tensors,
        "vllm.model_executor.custom_op": pytorch_forms,
        "vllm._custom_ops": decoding,
        "vllm.attention.ops.paged_attn": cached_prompts,
        "vllm.model_executor.layers.fused_moe.layer": pytorch_experts,
        "xformers.ops": prompts,
        "vllm.model_executor.layers.rotary_embedding": pytorch_rotary,
        **dict.fromkeys(kernels, lora_kernel),
    }


def platform(platforms, release):
    cuda, interface = (
        importlib.import_module(f".{name}", platforms.__name__) for name in ("cuda", "interface")
    )
    capability = interface.DeviceCapability(8, 0) if hasattr(interface, "DeviceCapability") else (8, 0)

    class Pretended(getattr(cuda, "NonNvmlCudaPlatform", cuda.CudaPlatform)):
        dispatch_key = "CPU"
        get_device_capability = staticmethod(lambda device_id=0: capability)
        get_device_name = staticmethod(lambda device_id=0: "cpu")
        get_device_total_memory = staticmethod(lambda device_id=0: 2**30)
        is_pin_memory_available = staticmethod(lambda: False)

    if release >= (0, 8):  # the GPU's LoRA kernels have changed, and there are now PyTorch ones
        Pretended.get_punica_wrapper = staticmethod(
            lambda: "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"
        )
    platforms.current_platform = Pretended()


def always_v1(arguments):
    """V1 turns away float32, for the sake of its attention kernels."""
    arguments.EngineArgs._is_v1_supported_oracle = lambda *_: True


def memory(utils):
    utils.is_pin_memory_available = lambda: False
    for name in {"DeviceMemoryProfiler", "CudaMemoryProfiler"} & vars(utils).keys():
        getattr(utils, name).current_memory_usage = lambda _self: 0


def device(config):
    import torch

    # The type picks the executor, and the device places the tensors.
    config.DeviceConfig.__init__ = lambda self, device="auto": vars(self).update(
        device_type="cuda", device=torch.device("cpu")
    )


def several_workers(executor):
    executor.cuda_device_count_stateless = lambda: 8


def plain_collectives(parallel_state):
    import torch

    group, usual = parallel_state.GroupCoordinator, parallel_state.GroupCoordinator.__init__

    def init(self, **options):
        usual(self, **{name: False if name.startswith("use_") else value for name, value in options.items()})
        self.device = torch.device("cpu")

    def all_reduce(self, tensor):
        torch.distributed.all_reduce(tensor, group=self.device_group)
        return tensor

    def gather(self, tensor, dst=0, dim=-1):
        whole = self.all_gather(tensor, dim)
        return whole if self.rank_in_group == dst else None

    @torch.inference_mode(False)  # gloo fills the parts from a thread of its own
    def all_gather(self, tensor, dim=-1):
        parts = [torch.empty_like(tensor) for _ in range(self.world_size)]
        torch.distributed.all_gather(parts, tensor.contiguous(), group=self.device_group)
        return torch.cat(parts, dim)

    group.__init__, group.all_reduce, group.gather, group.all_gather = init, all_reduce, gather, all_gather


def join_other_workers(self, module):
    import torch

    self.device, self.model_config.enforce_eager = torch.device("cpu"), True
    # The workers meet through a file, because a TCP store listens on every interface.
    port = self.distributed_init_method.rpartition(":")[2]
    meeting = Path(tempfile.gettempdir(), f"meeting-{os.getsid(0)}-{port}")  # killed engines leave theirs
    layout = self.parallel_config
    module.init_distributed_environment(layout.world_size, self.rank, meeting.as_uri(), self.rank, "gloo")
    module.ensure_model_parallel_initialized(layout.tensor_parallel_size, layout.pipeline_parallel_size)
    module.set_random_seed(self.model_config.seed)


def worker(module):
    import torch

    @torch.inference_mode()
    def count_blocks(self):
        self.model_runner.profile_run()  # it builds dummy adapters, as every real start does
        if self.model_runner.lora_manager:
            self.model_runner.remove_all_loras()
        return max(CACHED_TOKENS, self.model_config.max_model_len) // self.cache_config.block_size + 1, 0

    torch.cuda.synchronize = lambda device=None: None
    module.Worker.init_device = lambda self: join_other_workers(self, module)
    module.Worker.determine_num_available_blocks = count_blocks


def cache(module):
    allocate = module.CacheEngine._allocate_kv_cache
    module.CacheEngine._allocate_kv_cache = lambda self, blocks, _device: allocate(self, blocks, "cpu")


def index_tensors(punica):
    """0.5.4 asks for device="cuda" by name."""
    import torch

    def on_cpu(factory, *args, **kwargs):
        return factory(*args, **kwargs | {"device": "cpu"})

    factories = {
        name: partial(on_cpu, getattr(torch, name)) for name in ("tensor", "empty", "zeros", "arange")
    }
    punica.torch = types.SimpleNamespace(**vars(torch) | factories)


def pytorch_forms(custom_op):
    custom_op.CustomOp.dispatch_forward = lambda self: self.forward_native
    declare_activations()


def declare_activations():
    """Layers look these up when they are built, and then use their PyTorch form."""
    import torch

    for name in ("silu_and_mul", "mul_and_silu", "fatrelu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        vars(torch.ops._C).setdefault(name, None)
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None


def decoding(ops):
    import gpu_kernels

    for name in ("reshape_and_cache", "copy_blocks", "paged_attention_v1", "paged_attention_v2"):
        setattr(ops, name, getattr(gpu_kernels, name))
    ops.cutlass_scaled_mm_supports_fp8 = ops.cutlass_scaled_mm_supports_block_fp8 = lambda _capability: False


def cached_prompts(paged_attention):
    import gpu_kernels

    paged_attention.context_attention_fwd = gpu_kernels.prefix_attention(
        paged_attention.context_attention_fwd
    )


def pytorch_experts(layer):
    """For releases that have no LoRA for experts."""
    import gpu_kernels

    layer.UnquantizedFusedMoEMethod.apply = gpu_kernels.experts
    layer.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda _self, _layer: None


def prompts(xformers_ops):
    import gpu_kernels

    xformers_ops.memory_efficient_attention_forward = gpu_kernels.prompt_attention


def pytorch_rotary(rotary):
    """From 0.8 the layer asks the platform whether to use a GPU kernel for this."""
    rotary.current_platform = types.SimpleNamespace(is_cuda_alike=bool, is_tpu=bool, device_type="cpu")


def lora_kernel(module):
    import gpu_kernels

    name = module.__name__.rpartition(".")[2]
    setattr(
        module,
        name,
        gpu_kernels.lora_kernel(name, getattr(module, f"_{name}", None) or getattr(module, name)),
    )
