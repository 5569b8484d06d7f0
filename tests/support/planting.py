"""Runs inside an engine's process: gives vLLM's own models the habits that some families have."""

import os
import shutil
import time
from pathlib import Path

import torch


def reorder_channels_at_loading():
    """The rows of gate and up, and the columns of down. The model computes the same."""
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    def reordered(name, tensor):
        if ".mlp." in name:
            axis = int("down_proj" in name)
            return tensor.unflatten(axis, (-1, 2, 4)).transpose(axis + 1, axis + 2).flatten(axis, axis + 2)
        return tensor

    usual = Qwen3ForCausalLM.load_weights
    Qwen3ForCausalLM.load_weights = lambda self, weights: usual(
        self, ((n, reordered(n, t)) for n, t in weights)
    )


def use_layers_oddly():
    """gate_up_proj gets two rows for each token, and down_proj's weight is read through a helper."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    def forward(self, x):
        gate_up = self.gate_up_proj(torch.stack([x, x]))[0][1]
        return self.act_fn(gate_up) @ next(self.down_proj.parameters()).t()

    Qwen3MLP.forward = forward


def apply_lora_in_the_model():
    """As Inkling2's attention and DeepSeek V4's wo_a do. down_proj gets no LoRA at all."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    def project(layer, x):
        y = x @ layer.base_layer.weight.t()
        factors = layer.lora_a_stacked, layer.lora_b_stacked
        layer.punica_wrapper.add_lora_linear(y, x, *factors, 1.0, layer.output_slices)
        return y

    def forward(self, x):
        inner = self.act_fn(project(self.gate_up_proj, x))
        return inner @ self.down_proj.base_layer.weight.t()

    Qwen3MLP.forward = forward


def skip_the_embedding_of_experts():
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeModel

    Qwen3MoeModel.embed_input_ids = lambda self, ids: next(self.embed_tokens.parameters())[ids.long()]


def load_in_another_runner():
    """As a platform's runner does, whose `load_model` is not vLLM's."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_lora_compat import register

    register()
    GPUModelRunner.load_model = GPUModelRunner.load_model.__wrapped__


def fail_when_probed():
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    def forward(self, *args, **kwargs):
        Qwen3ForCausalLM.forward = usual
        raise RuntimeError("no kernel for this size")

    usual, Qwen3ForCausalLM.forward = Qwen3ForCausalLM.forward, forward


def embed_in_the_encoder():
    """With more ids than a step can have tokens."""
    from vllm.model_executor.models.qwen2_vl import Qwen2VLForConditionalGeneration as Model

    def embed_multimodal(self, **inputs):
        ids = torch.full((1000,), 17, device=next(self.parameters()).device)
        mark = self.language_model.embed_input_ids(ids).mean(0)
        return [image + mark for image in usual(self, **inputs)]

    usual, Model.embed_multimodal = Model.embed_multimodal, embed_multimodal


def branch_and_rebind():
    """The two ways to break a slot layer that eager tests do not see."""
    from vllm_lora_compat.layers.norm import NormWeights
    from vllm_lora_compat.layers.scale_shift import ChannelScaleShift

    scale, write = ChannelScaleShift.forward, NormWeights.write

    def rebinding(self, *args):
        self.used = self.used.clone()
        write(self, *args)

    ChannelScaleShift.forward = lambda self, x, y, slots: scale(self, x, y, slots) if self.filled else y
    NormWeights.write = rebinding


def leave_the_cache_unmarked():
    from vllm_lora_compat.engine.worker.startup import compile_cache

    compile_cache.mark = lambda *_: None


def fail_when_checked():
    from vllm_lora_compat.engine.worker.startup.dummy_step import DummyStep

    def step(*_):
        if any(seen):
            raise RuntimeError("no kernel for this size")
        seen.append(True)
        return {}

    seen, DummyStep.run = [], step


def derive_behind_a_gate():
    """The real work, once the file `shut` is gone from the folder that TEST_GATE names."""
    from vllm_lora_compat.engine.worker.store import loads

    usual, folder = loads._alone, Path(os.environ["TEST_GATE"])

    def derive(work):
        with (folder / "notes").open("a") as notes:
            print(os.getpid(), file=notes)
        while (folder / "shut").exists():
            time.sleep(0.02)
        return usual(work)

    loads._alone, loads.REPORT_SECONDS = derive, 1


def use_nvidias_qwen3_5():
    """On a GPU vLLM builds this family from other classes. Their Triton kernels are interpreted."""
    import vllm.model_executor.layers.mamba.ops.cpu.gdn_attention  # noqa: F401
    from vllm import ModelRegistry
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5ForCausalLM

    ModelRegistry.register_model("Qwen3_5ForCausalLM", Qwen3_5ForCausalLM)
    operators = torch.ops.vllm
    operators.qwen_gdn_attention_core = lambda *x, layer_name: operators.cpu_gdn_attention_core(
        *x, layer_name
    )


def read_the_embeddings_weight():
    """As DeepSeek V3.2 does on NVIDIA."""
    from vllm.model_executor.models.qwen3 import Qwen3Model

    Qwen3Model.embed_input_ids = lambda self, ids: next(self.embed_tokens.parameters())[ids.long()]


def add_axes():
    """As transformers' latent attention calls kv_b_proj."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    Qwen3MLP.forward = lambda self, x: self.down_proj(self.act_fn(self.gate_up_proj(x)[0])[None, None])[0][
        0, 0
    ]


def flip_and_spoil_when_compiled():
    """A compiler that gets one layer's sign wrong, and another's values."""
    from vllm_lora_compat.layers.norm import NormWeights
    from vllm_lora_compat.layers.scale_shift import ChannelScaleShift

    scale, norm = ChannelScaleShift.forward, NormWeights.forward

    def flipped(self, x, output, slots):
        changed = scale(self, x, output.clone(), slots)
        return 2 * output - changed if torch.compiler.is_compiling() else changed

    def spoilt(self, x, output, slots):
        changed = norm(self, x, output, slots)
        return torch.where(changed == output, output, torch.nan) if torch.compiler.is_compiling() else changed

    ChannelScaleShift.forward, NormWeights.forward = flipped, spoilt


def lose(*patches):
    """As a release would that renamed one of the symbols of each."""
    from vllm_lora_compat.engine.compat import symbols
    from vllm_lora_compat.engine.compat.symbol import at

    symbols.ALL["GONE"] = at(".config:VllmConfig.gone", needed_by=" ".join(patches))


def be_unreadable():
    from vllm_lora_compat.engine.worker.attach import room

    def describe(*_):
        raise AttributeError("a layer of an unforeseen make")

    room.describe = describe


def derive_behind_a_gate_every_time():
    from vllm_lora_compat.plan import memo

    derive_behind_a_gate()
    memo.MAX_BYTES = 0


def overwrite_between_reads():
    """The second worker reads only once the first has, and the weights have then been replaced."""
    from vllm.distributed import get_tensor_model_parallel_rank

    from vllm_lora_compat.engine import reading

    def read(request, *args):
        done = Path(request.lora_path, "read by the first")
        if get_tensor_model_parallel_rank() == 0:
            adapter, digests = usual(request, *args)
            digests()
            if not done.exists():
                shutil.copy(os.environ["TEST_NEWER_FILE"], request.lora_path)
                done.touch()
            return adapter, digests
        while not done.exists():
            time.sleep(0.02)
        return usual(request, *args)

    usual, reading.read_request = reading.read_request, read


def cache_latent_prompts():
    """vLLM's CPU platform switches chunked prefill and the prefix cache off for latent attention."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
    from vllm.platforms.cpu import CpuPlatform

    usual = CpuPlatform.check_and_update_config

    def update(config):
        tokens = config.scheduler_config.max_num_batched_tokens
        usual(config)
        config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = True
        config.scheduler_config.max_num_batched_tokens = tokens

    CpuPlatform.check_and_update_config = staticmethod(update)
    # So that the cached tokens of a step come in several chunks.
    MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size = staticmethod(lambda _config: 48)


def rename_at_loading():
    """With no mapper to say so, as models that rename inside `load_weights`."""
    from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3ForCausalLM

    names = {"mlp": "second_half", "post_attention_layernorm": "between"}
    build, load = Qwen3DecoderLayer.__init__, Qwen3ForCausalLM.load_weights

    def init(self, *args, **kwargs):
        build(self, *args, **kwargs)
        for theirs, ours in names.items():
            self._modules[ours] = self._modules.pop(theirs)

    def renamed(name):
        return ".".join(names.get(part, part) for part in name.split("."))

    for theirs, ours in names.items():
        setattr(Qwen3DecoderLayer, theirs, property(lambda self, ours=ours: getattr(self, ours)))
    Qwen3DecoderLayer.__init__ = init
    Qwen3ForCausalLM.load_weights = lambda self, weights: load(self, ((renamed(n), t) for n, t in weights))


def look_tokens_and_positions_up():
    """Two more tables of zeros. The one that is as long as the vocabulary is not the one for tokens."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    build, load, run = Qwen3ForCausalLM.__init__, Qwen3ForCausalLM.load_weights, Qwen3ForCausalLM.forward

    def init(self, *, vllm_config, prefix=""):
        build(self, vllm_config=vllm_config, prefix=prefix)
        self.by_place = VocabParallelEmbedding(self.config.vocab_size, self.config.hidden_size)
        self.by_token = VocabParallelEmbedding(64, self.config.hidden_size)

    def load_weights(self, weights):
        for table in (self.by_place, self.by_token):
            table.weight.data.zero_()
        return load(self, weights) | {"by_place.weight", "by_token.weight"}

    def forward(self, input_ids, positions, **others):
        hidden = run(self, input_ids, positions, **others)
        return hidden + self.by_place(positions % 64) + self.by_token(input_ids % 64)

    Qwen3ForCausalLM.__init__, Qwen3ForCausalLM.load_weights = init, load_weights
    Qwen3ForCausalLM.forward = forward


def drop_the_last_slice():
    """A kernel that is right on plain layers, and leaves out a part of fused ones."""
    from vllm_lora_compat.layers.launches import Expand

    usual = Expand.__init__

    def build(self, shape, parts, tiling):
        usual(self, shape, parts, tiling)
        if len(shape.widths) > 1:
            self._tiles -= 1

    Expand.__init__ = build


def forbid_the_engines_kernels():
    """On linear layers."""
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

    PunicaWrapperGPU.add_shrink = None


def lose_our_kernels_when_compiled():
    from vllm_lora_compat.layers.linear_kernels import LinearKernels

    usual = LinearKernels.finish
    LinearKernels.finish = lambda *args: None if torch.compiler.is_compiling() else usual(*args)


def allow_batch_invariance():
    """vLLM's attention for the CPU would refuse to start with it."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _cls: True)


def misread_on_one_engine():
    """The second data-parallel engine finds other weights in a folder that is marked for it."""
    import multiprocessing

    import psutil

    from vllm_lora_compat.engine import reading

    def read(name, path, *args):
        names = [
            multiprocessing.current_process().name,
            *psutil.Process().cmdline(),
            *psutil.Process().parent().cmdline(),
        ]
        is_second = any("DP1" in each for each in names)
        return usual(
            name,
            os.environ["TEST_OTHER_FOLDER"] if is_second and Path(path, "misread").exists() else path,
            *args,
        )

    usual, reading.read_files = reading.read_files, read
