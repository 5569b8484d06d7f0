"""What runs inside an offline engine's process. vLLM is imported there, never in the tests' own."""

import os
import sys
import traceback

SLOW_IMPORTS = [
    "vllm.entrypoints.llm",
    "vllm.lora.worker_manager",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.worker.worker",
    "transformers.modeling_utils",
]
llm = None


def serve(connection, settings, log):
    os.setsid()
    os.environ.update(settings)
    sys.path.append(os.environ["PYTHONPATH"])  # multiprocessing replaced the path with the tests' own
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    while True:
        function, args = connection.recv()
        try:
            connection.send((None, function(*args)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            connection.send((f"{' '.join(cls.__name__ for cls in type(error).__mro__)}: {error}", None))


def start(model, options):
    from vllm import LLM

    # vLLM inspects a model's class in a new process only to keep CUDA out of this one.
    if registry := sys.modules.get("vllm.model_executor.models.registry"):
        registry._run_in_subprocess = lambda inspect: inspect()
    global llm
    llm = LLM(model, **{name: value for name, value in options.items() if value is not None})


def declare_stacked_experts():
    """Gives Qwen3-MoE the other of vLLM's two expert layers, the one that Qwen3-VL and gpt-oss get."""
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    Qwen3MoeForCausalLM.is_3d_moe_weight = True


def allow_compiling():
    """vLLM's CPU platform turns compilation off when it sees that LoRA is on."""
    from vllm.platforms.cpu import CpuPlatform

    usual = CpuPlatform.check_and_update_config

    def update(config):
        lora_config, config.lora_config = config.lora_config, None
        usual(config)
        config.lora_config = lora_config

    CpuPlatform.check_and_update_config = staticmethod(update)


def lora_request(reference, **options):
    from vllm.lora.request import LoRARequest

    return reference and LoRARequest(*reference, **options)


def generate(inputs, adapters, sampling):
    from vllm import SamplingParams

    requests = [lora_request(adapter) for adapter in adapters]
    results = llm.generate(inputs, SamplingParams(**sampling), lora_request=requests, use_tqdm=False)
    answers = []
    for result in results:
        assert len({tuple(fork.token_ids) for fork in result.outputs}) == 1, "the forks differ"
        steps = [*(result.prompt_logprobs or [None])[1:], *(result.outputs[0].logprobs or [])]
        logprobs = [{token: entry.logprob for token, entry in step.items()} for step in steps]
        answers.append((list(result.outputs[0].token_ids), logprobs))
    return answers


def pool(task, inputs, adapters):
    from vllm import PoolingParams

    requests = [lora_request(adapter) for adapter in adapters]
    names = ("normalize",) * (task == "embed") + ("use_activation", "activation")
    params = PoolingParams(**{next(name for name in names if name in PoolingParams.__struct_fields__): False})
    results = llm.encode(inputs, params, pooling_task=task, lora_request=requests, use_tqdm=False)
    return [result.outputs.data.tolist() for result in results]


def remove(lora_id):
    llm.llm_engine.remove_lora(lora_id)


def reload(adapter):
    llm.llm_engine.add_lora(lora_request(adapter, load_inplace=True))


def cache_key():
    return llm.llm_engine.vllm_config.additional_config.get("lora_compat")


def exercise_patches():
    """What each target holds at first, after two activations, after one, and after the undo."""
    import inspect

    from vllm_lora_compat.engine import activation, package
    from vllm_lora_compat.engine.gate import decide
    from vllm_lora_compat.engine.table import PATCHES

    def snapshot():
        return [inspect.getattr_static(*place, None) for place in places]

    activation.deactivate()
    decision = decide(package.version(), PATCHES)
    places = [target.probe() for patch in decision.chosen for target in patch.targets_here()]
    stock = snapshot()
    activation.activate()
    once = snapshot()
    activation.activate()
    twice = snapshot()
    activation.deactivate()
    return {
        "chosen": [patch.name for patch in decision.chosen],
        "by_probing": [patch.name for patch in decide("0.1.dev1", PATCHES).chosen],
        "warning": decision.warning,
        "all_changed": all(a is not b for a, b in zip(stock, once, strict=True)),
        "idempotent": once == twice,
        "undone": snapshot() == stock,
    }
