"""For 0.8's V1 engine, which is its default on a GPU and has no CPU worker."""

import os
import sys
import types

import as_gpu


def prepare(release):
    actions = as_gpu.prepare(release)
    os.environ.update(VLLM_ATTENTION_BACKEND="FLASH_ATTN", VLLM_USE_V1="1")
    kernels = {"flash_attn_varlen_func": attend, "get_scheduler_metadata": None}
    sys.modules["vllm.vllm_flash_attn"] = types.SimpleNamespace(**kernels, flash_attn_with_kvcache=None)
    versions = {"get_flash_attn_version": lambda: 2, "flash_attn_supports_fp8": bool}
    sys.modules["vllm.vllm_flash_attn.fa_utils"] = types.SimpleNamespace(**versions)  # its place in 0.8.2
    actions["vllm.engine.arg_utils"] = as_gpu.always_v1
    return actions | {"vllm.v1.worker.gpu_worker": worker, "vllm.v1.attention.backends.flash_attn": attention}


def worker(module):
    import torch

    def init_device(self):
        as_gpu.join_other_workers(self, module)
        self.model_runner = module.GPUModelRunner(self.vllm_config, self.device)

    def available_memory(self):
        self.model_runner.profile_run()
        return 2**25

    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.get_device_properties = lambda _device: types.SimpleNamespace(multi_processor_count=1)
    module.Worker.init_device = init_device
    module.Worker.determine_available_memory = torch.inference_mode()(available_memory)


def attention(backend):
    import paged_attention
    import torch

    def store(key, value, key_cache, value_cache, slots, *_):
        caches = (cache.transpose(1, 2) for cache in (key_cache, value_cache))
        paged_attention.store(key[: len(slots)], value[: len(slots)], *caches, slots)

    torch.ops._C_cache_ops.reshape_and_cache_flash = store
    backend.get_flash_attn_version = lambda: 2
    backend.use_cascade_attention = lambda *_, **__: False


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, **options):
    import paged_attention

    paged_attention.attend(
        query=q,
        key_cache=k.transpose(1, 2),
        value_cache=v.transpose(1, 2),
        output=out,
        query_start_loc=cu_seqlens_q,
        seq_lens=seqused_k,
        block_table=block_table,
        scale=options["softmax_scale"],
        sliding_window=tuple(options["window_size"]),
        s_aux=None,
        **{name: options[name] for name in ("causal", "alibi_slopes", "softcap")},
    )
