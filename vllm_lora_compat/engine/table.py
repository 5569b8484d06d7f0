"""Every patch. This one table drives the gate and the list in the docs."""

from dataclasses import replace

from vllm_lora_compat.engine import (
    adapter_tokenizer,
    admission,
    admission_v0,
    admission_v1,
    audit,
    compile_cache,
    declare,
    front_end,
    growth,
    holding,
    http_status,
    loading,
    manager,
    metrics,
    prompt_logprobs,
    qwen2_5_vl_import,
    rebasing,
    reload_once,
    requests,
    reserving,
    startup,
)
from vllm_lora_compat.engine.patching import Patch, Target
from vllm_lora_compat.engine.releases import Range

_SOURCE = "https://github.com/vllm-project/vllm/blob/"
_V0 = Range(last="0.10.2")
_V1 = Range("0.8.0")
_LOAD_LORA_MODEL = (".v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.load_lora_model",)
_TOKENIZER_GROUP = ".transformers_utils.tokenizer_group.tokenizer_group:TokenizerGroup"
_LOAD_LORA_ADAPTER = (".entrypoints.openai.models.serving:OpenAIServingModels.load_lora_adapter",)


def _on_manager(method: str) -> tuple[str, ...]:
    return tuple(f".lora.{module}:LoRAModelManager.{method}" for module in ("model_manager", "models"))


def _on_worker_manager(method: str) -> tuple[str, ...]:
    return (f".lora.worker_manager:WorkerLoRAManager.{method}",)


def _worker_methods(module: str) -> tuple[Target, ...]:
    return (
        Target((f"{module}:WorkerBase.{admission.STAGE}",), lambda _: holding.stage, adds=True),
        Target((f"{module}:WorkerBase.{admission.SETTLE}",), lambda _: holding.settle, adds=True),
    )


def _prompt_logprobs_of(worker: str) -> tuple[Target, ...]:
    parameters = ("logits_fn", "hidden_states")
    return tuple(
        Target((f"{worker}.{method}",), prompt_logprobs.with_logits_fn, parameters, if_present=True)
        for method in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs")
    )


# The first patch is the reason for the others: the plugin stays off unless its needs are met.
PATCHES = (
    Patch(
        "load",
        (
            Target(_on_worker_manager("_load_adapter"), loading.load_adapter, ("lora_request",)),
            Target(_on_manager("_create_merged_loras_inplace"), manager.merge_once, ("lora_model",)),
        ),
        Range(),
        "vLLM checks only the last part of a module's name, and drops tensors that land nowhere.",
        _SOURCE + "main/vllm/lora/worker_manager.py",
        needs=("load", "layers", "start-up", "admission"),
    ),
    Patch(
        "layers",
        (
            Target(_on_manager("_create_lora_modules"), reserving.create_lora_modules),
            Target(_on_manager("activate_adapter"), manager.activate_adapter, ("lora_id",)),
            Target(_LOAD_LORA_MODEL, compile_cache.load_lora_model, if_present=True),
            Target(_LOAD_LORA_MODEL, rebasing.load_lora_model, if_present=True),
        ),
        Range(),
        "vLLM's LoRA layers hold only low-rank factors, and only on some layers.",
        _SOURCE + "main/vllm/lora/model_manager.py",
    ),
    Patch(
        "start-up",
        (
            Target((".engine.arg_utils:EngineArgs.from_cli_args",), startup.from_cli_args, ("args",)),
            Target((".engine.arg_utils:EngineArgs.create_engine_config",), startup.create_engine_config),
            Target(
                (".model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.weight_loader",),
                growth.weight_loader,
                ("param", "loaded_weight"),
            ),
        ),
        Range(),
        "Room is reserved before the KV cache takes the rest, but the engine never sees --lora-modules.",
        _SOURCE + "main/vllm/engine/arg_utils.py",
    ),
    Patch(
        "admission-v0",
        (
            *_worker_methods(".worker.worker_base"),
            Target(
                (".engine.llm_engine:LLMEngine._add_processed_request",),
                admission_v0.add_processed_request,
                ("processed_inputs", "params", "lora_request"),
            ),
            Target((".engine.llm_engine:LLMEngine.add_lora",), admission_v0.add_lora, ("lora_request",)),
            Target((".engine.llm_engine:LLMEngine.remove_lora",), admission_v0.remove_lora, ("lora_id",)),
        ),
        _V0,
        "An adapter that fails to load inside the model step kills the engine.",
        _SOURCE + "v0.7.2/vllm/engine/llm_engine.py",
        duty="admission",
    ),
    Patch(
        "admission-v1",
        (
            *_worker_methods(".v1.worker.worker_base"),
            Target(
                (f".v1.engine.core:EngineCore.{admission_v1.ADMIT}",), lambda _: admission_v1.admit, adds=True
            ),
            Target((".v1.engine.core:EngineCore.add_request",), admission_v1.core_add_request, ("request",)),
            Target((".v1.engine.core:EngineCore.remove_lora",), admission_v1.core_remove_lora, ("lora_id",)),
            *(
                Target((f".v1.engine.{owner}.collective_rpc",), rebasing.collective_rpc, if_present=True)
                for owner in ("core:EngineCore", "llm_engine:LLMEngine", "async_llm:AsyncLLM")
            ),
            *(
                Target((f"{front}.{method}",), wrap, (parameter,))
                for front, admitting in (
                    (".v1.engine.llm_engine:LLMEngine", front_end.admitting),
                    (".v1.engine.async_llm:AsyncLLM", front_end.admitting_async),
                )
                for method, wrap, parameter in (
                    ("add_request", admitting, "lora_request"),
                    ("add_lora", admitting, "lora_request"),
                    ("remove_lora", front_end.remove_lora, "lora_id"),
                )
            ),
            Target(
                (
                    ".v1.engine.input_processor:InputProcessor.process_inputs",
                    ".v1.engine.processor:Processor.process_inputs",
                ),
                front_end.process_inputs,
            ),
        ),
        _V1,
        "An adapter that fails to load inside the model step kills the engine.",
        _SOURCE + "main/vllm/v1/engine/core.py",
        duty="admission",
        needs=("prompt-logprobs",),
    ),
    Patch(
        "offline-batch",
        (Target((".entrypoints.llm:LLM._validate_and_add_requests",), requests.add_all_or_none),),
        Range(last="0.11.0"),
        "Requests queued before a refusal come back in the results of the next offline call.",
        _SOURCE + "v0.11.2/vllm/entrypoints/llm.py",
    ),
    Patch(
        "prompt-logprobs",
        (
            *_prompt_logprobs_of(".v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker"),
            *_prompt_logprobs_of(".v1.worker.cpu.logprob:CPUPromptLogprobsWorker"),
            Target(
                (".v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict",),
                prompt_logprobs.with_runners_model,
                ("hidden_states",),
                if_present=True,
            ),
        ),
        _V1,
        "The output head gets slices of prompt rows with nothing to say which adapter each belongs to.",
        _SOURCE + "main/vllm/v1/worker/gpu/sample/prompt_logprob.py",
    ),
    Patch(
        "http-status",
        (Target(_LOAD_LORA_ADAPTER, http_status.load_lora_adapter),),
        Range("0.23.0"),
        "A refused load is answered with 500, so controllers retry it.",
        _SOURCE + "main/vllm/entrypoints/openai/models/serving.py",
    ),
    Patch(
        "reload-once",
        (Target(_LOAD_LORA_ADAPTER, reload_once.load_lora_adapter, ("request",)),),
        Range("0.15.0", "0.32.0"),
        "After a load in place, the server reads the adapter's files again for every request.",
        _SOURCE + "main/vllm/entrypoints/openai/models/serving.py",
    ),
    Patch(
        "metrics",
        tuple(
            Target((f"{module}:PrometheusStatLogger.__init__",), metrics.stat_logger, if_present=True)
            for module in (".v1.metrics.loggers", ".engine.metrics")
        ),
        Range(),
        "vLLM's metrics do not count adapter loads or refusals.",
        _SOURCE + "main/vllm/v1/metrics/loggers.py",
    ),
    Patch(
        "key-names",
        (
            Target(
                tuple(f".lora.{module}:parse_fine_tuned_lora_name" for module in ("lora_model", "models")),
                loading.parse_name,
                ("name",),
            ),
        ),
        Range(),
        "Trainers that bring their own loader still use vLLM's key parser, which rejects wrapped names.",
        _SOURCE + "main/vllm/lora/utils.py",
    ),
    Patch(
        "declare-lora",
        (
            Target(
                (".config.model:ModelConfig.is_lora_supported",), declare.is_lora_supported, if_present=True
            ),
            Target(_LOAD_LORA_MODEL, declare.load_lora_model, ("model",)),
        ),
        _V1,
        "Some models, such as GPT-2, lack only the declaration that they support LoRA.",
        _SOURCE + "main/vllm/model_executor/models/interfaces.py",
    ),
    Patch(
        "adapter-tokenizer",
        tuple(
            Target((f"{_TOKENIZER_GROUP}.{method}",), adapter_tokenizer.get_lora_tokenizer, ("lora_request",))
            for method in ("get_lora_tokenizer", "get_lora_tokenizer_async")
        ),
        Range(last="0.6.2"),
        "Requests fail if a newer transformers saved the tokenizer in the adapter's folder.",
        _SOURCE + "v0.6.3/vllm/transformers_utils/tokenizer.py",
    ),
    Patch(
        "qwen2.5-vl-import",
        (Target((qwen2_5_vl_import.PLACE,), qwen2_5_vl_import.image_processor, adds=True),),
        Range("0.7.2", "0.7.2"),
        "vLLM imports an image processor that transformers dropped before releasing 4.49.0.",
        _SOURCE + "v0.7.3/vllm/model_executor/models/qwen2_5_vl.py",
        is_needed=qwen2_5_vl_import.is_needed,
        is_optional=True,
    ),
)

_BY_NAME = {patch.name: patch for patch in PATCHES}
# Audit mode only watches, at the same places.
AUDIT_PATCHES = (
    replace(
        _BY_NAME["load"],
        targets=(Target(_on_worker_manager("_load_adapter"), audit.load_adapter, ("lora_request",)),),
        needs=("load", "layers", "start-up"),
    ),
    replace(
        _BY_NAME["layers"], targets=(Target(_on_manager("_create_lora_modules"), audit.create_lora_modules),)
    ),
    _BY_NAME["start-up"],
    _BY_NAME["metrics"],
)
