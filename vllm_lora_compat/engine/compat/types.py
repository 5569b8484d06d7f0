"""The engine's types, as the newest release has them. Import this under TYPE_CHECKING only.

What that release no longer has is described by a protocol.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from transformers import TokenizersBackend
from vllm import LLM, PoolingParams, SamplingParams
from vllm.config import CacheConfig, LoRAConfig, ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.entrypoints.pooling.types import AnyPoolingRequest, PoolingServeContext
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonDecodeMetadata,
    MLACommonMetadata,
)
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.renderers import BaseRenderer
from vllm.renderers.params import ChatParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.executor.abstract import Executor
from vllm.v1.pool.metadata import PoolingMetadata
from vllm.v1.request import Request
from vllm.v1.worker.gpu.model_runner import GPUModelRunner as ModelRunner
from vllm.v1.worker.worker_base import WorkerBase

__all__ = [
    "LLM",
    "BaseLinearLayerWithLoRA",
    "BaseRenderer",
    "ChatCompletionRequest",
    "ChatParams",
    "EngineArgs",
    "EngineCore",
    "EngineCoreOutput",
    "EngineCoreRequest",
    "Executor",
    "FrontEnd",
    "InputProcessor",
    "LatentMetadata",
    "LatentPrompts",
    "LinearBase",
    "LoRAConfig",
    "LoRAKernelMeta",
    "LoRALayerWeights",
    "LoRAModel",
    "LoRAModelManager",
    "LoRARequest",
    "LoadLoRAAdapterRequest",
    "MLAAttention",
    "ModelConfig",
    "ModelRunner",
    "OpenAIServingChat",
    "OpenAIServingModels",
    "OutputProcessor",
    "PoolingContext",
    "PoolingIOProcessor",
    "PoolingMetadata",
    "PoolingParams",
    "Request",
    "SamplingParams",
    "SchedulerOutput",
    "TokenizerGroup",
    "TokenizersBackend",
    "UnloadLoRAAdapterRequest",
    "V0Engine",
    "VllmConfig",
    "VocabParallelEmbedding",
    "WorkerBase",
    "WorkerLoRAManager",
]

FrontEnd = LLMEngine | AsyncLLM
PoolingContext = PoolingServeContext[AnyPoolingRequest]
LatentMetadata = MLACommonMetadata[MLACommonDecodeMetadata]


class LatentPrompts(Protocol):
    """A backend of latent attention."""

    kv_b_proj: object
    forward_mha: Callable[..., object]


class _Sequence(Protocol):
    lora_request: LoRARequest


class _SequenceGroup(Protocol):
    request_id: str
    lora_request: LoRARequest

    def get_seqs(self) -> Sequence[_Sequence]: ...


class _V0Scheduler(Protocol):
    waiting: deque[_SequenceGroup]
    running: deque[_SequenceGroup]
    swapped: deque[_SequenceGroup]


class V0Engine(Protocol):
    """`LLMEngine` of the first generation."""

    lora_config: LoRAConfig
    cache_config: CacheConfig
    parallel_config: ParallelConfig
    model_executor: Executor
    scheduler: Sequence[_V0Scheduler]


class _TokenizerCache(Protocol):
    def put(self, lora_id: int, tokenizer: object) -> None: ...


class TokenizerGroup(Protocol):
    tokenizer: object
    lora_tokenizers: _TokenizerCache
