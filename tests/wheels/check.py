"""Checks the patch table against the source of every published vLLM wheel, without installing any.

python -m tests.wheels.check [VERSION ...]
"""

import sys

from packaging.version import Version

from tests.wheels.reading import Source, parameters
from tests.wheels.sources import published, source_of
from vllm_lora_compat.engine.releases import OLDEST, Range, release_of
from vllm_lora_compat.engine.table import AUDIT_PATCHES, PATCHES

MANAGER = (".lora.models:LoRAModelManager", ".lora.model_manager:LoRAModelManager")
CLIENT = ".v1.engine.core_client"
MANAGER_STATE = (
    "modules",
    "packed_modules",
    "packed_modules_mapping",
    "lora_index_to_id",
    "lora_slots",
    "capacity",
)
MANAGER_STATE += (
    "vocab_size",
    "supported_lora_modules",
    "_match_target_modules",
    "list_adapters",
    "remove_adapter",
)
FRONTS = (".v1.engine.llm_engine:LLMEngine", ".v1.engine.async_llm:AsyncLLM")
V1 = Range("0.8.0")
# What the patches call, beyond their targets. Any one place in a row will do.
RELIED_ON = [
    (Range(), [".lora.worker_manager:WorkerLoRAManager.set_active_adapters"]),
    (Range(), [".lora.worker_manager:WorkerLoRAManager.remove_adapter"]),
    (Range(), [".lora.worker_manager:WorkerLoRAManager.remove_all_adapters"]),
    (Range(), [".lora.utils:get_adapter_absolute_path"]),
    (Range(), [".lora.lora:PackedLoRALayerWeights", ".lora.lora_weights:PackedLoRALayerWeights"]),
    (Range(), [".lora.layers:BaseLayerWithLoRA"]),
    (Range(), [".model_executor.layers.logits_processor:LogitsProcessor._get_logits"]),
    (V1, [f"{CLIENT}:SyncMPClient.{name}" for name in ("call_utility", "_call_utility")]),
    (V1, [f"{CLIENT}:AsyncMPClient.{name}" for name in ("call_utility_async", "_call_utility_async")]),
    *((Range(), [f"{manager}.{name}" for manager in MANAGER]) for name in MANAGER_STATE),
    *(
        (V1, [f".v1.engine.core:EngineCore.{name}"])
        for name in ("abort_requests", "model_executor", "scheduler")
    ),
    (V1, [".executor.executor_base:ExecutorBase.vllm_config", ".v1.executor.abstract:Executor.vllm_config"]),
    *((V1, [f"{front}.engine_core"]) for front in FRONTS),
    (V1, [f"{FRONTS[0]}.vllm_config"]),
    *((V1, [f"{front}.input_processor", f"{front}.processor"]) for front in FRONTS),
    (
        V1,
        [
            ".v1.engine.processor:Processor.lora_config",
            ".v1.engine.input_processor:InputProcessor.lora_config",
        ],
    ),
    (V1, [".v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.lora_manager"]),
]


def faults(source, release):
    for patch in (patch for patch in (*PATCHES, *AUDIT_PATCHES) if release in patch.releases):
        # A place without a leading dot is in another package.
        targets = [target for target in patch.targets if target.places[0].startswith(".")]
        present = [t for t in targets if not t.if_present or any(map(source.find, t.places))]
        for target in present or targets:
            if fault := _fault(source, target):
                yield f"{patch.name}: {fault}"
    for releases, places in RELIED_ON:
        if release in releases and not any(map(source.find, places)):
            yield f"there is no {places[0]}"


def _fault(source, target):
    if target.adds:
        return None if any(map(source.has_owner, target.places)) else f"nothing can take {target.places[0]}"
    functions = list(filter(None, map(source.find, target.places)))
    if not functions:
        return f"there is no {target.places[0]}"
    if not any(set(target.parameters) <= parameters(function) for function in functions):
        return f"{target.places[0]} does not take {', '.join(target.parameters)}"
    return None


def main(wanted):
    versions, failed = [*map(Version, wanted)] or published("vllm", OLDEST), 0
    for version in versions:
        found = list(
            dict.fromkeys(faults(Source(source_of("vllm", version), "vllm"), release_of(str(version))))
        )
        print(f"{version}: {'; '.join(found) or 'ok'}", flush=True)
        failed += bool(found)
    print(f"{len(versions) - failed} of {len(versions)} releases have every target")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
