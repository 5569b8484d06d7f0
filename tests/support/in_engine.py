"""What runs inside an offline engine's process. vLLM is imported there, never in the tests' own."""

import gc
import inspect
import os
import sys
import traceback
from importlib.metadata import entry_points

SLOW_IMPORTS = [
    "vllm.entrypoints.llm",
    "vllm.lora.worker_manager",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.worker.worker",
    "vllm.entrypoints.openai.chat_completion.serving",
    "transformers.modeling_utils",
    "torch._inductor.compile_fx",
    "compressed_tensors",
]
llm = None
_replays = 0


def serve(connection, settings, log):
    gc.freeze()  # vLLM collects several times as it starts, and each would copy all that was imported
    os.setsid()
    os.environ.update(settings)
    sys.path += os.environ.get("PYTHONPATH", "").split(os.pathsep)  # multiprocessing replaced the path
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if activation := sys.modules.get("vllm_lora_compat.engine.activation"):  # 0.5.4 loads it on import
        deactivate()
        activation.activate()
    while True:
        function, args = connection.recv()
        try:
            connection.send((None, function(*args)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            connection.send((f"{' '.join(cls.__name__ for cls in type(error).__mro__)}: {error}", None))


def _inspect_models_here():
    """vLLM inspects a model's class in a new process only to keep CUDA out of this one."""
    if registry := sys.modules.get("vllm.model_executor.models.registry"):
        registry._run_in_subprocess = lambda function: function()


def run_command(line):
    _inspect_models_here()
    sys.argv = list(line)
    (script,) = entry_points(group="console_scripts", name=line[0])
    script.load()()


def start(model, options):
    from vllm import LLM

    _inspect_models_here()
    global llm
    llm = LLM(model, **{name: value for name, value in options.items() if value is not None})


def architectures():
    from vllm import ModelRegistry

    return list(ModelRegistry.get_supported_archs())


def automatic_dtype(model, options):
    from vllm import EngineArgs

    _inspect_models_here()
    return EngineArgs(model=model, max_model_len=256, **options).create_model_config().dtype


def declare_stacked_experts():
    """Gives Qwen3-MoE the other of vLLM's two expert layers, the one that Qwen3-VL and gpt-oss get."""
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    Qwen3MoeForCausalLM.is_3d_moe_weight = True


def lora_request(reference, **options):
    from vllm.lora.request import LoRARequest

    return reference and LoRARequest(*reference, **options)


def generate(inputs, adapters, sampling):
    from vllm import SamplingParams

    requests = [lora_request(adapter) for adapter in adapters]
    results = llm.generate(inputs, SamplingParams(**sampling), lora_request=requests, use_tqdm=False)
    return [answer_of(result) for result in results]


def answer_of(result):
    assert len({tuple(fork.token_ids) for fork in result.outputs}) == 1, "the forks differ"
    steps = [*(result.prompt_logprobs or [None])[1:], *(result.outputs[0].logprobs or [])]
    logprobs = [{token: entry.logprob for token, entry in step.items()} for step in steps]
    return list(result.outputs[0].token_ids), logprobs


def cached_tokens(prompt, adapter):
    from vllm import SamplingParams

    inputs, sampling = {"prompt_token_ids": prompt}, SamplingParams(max_tokens=1)
    return llm.generate(inputs, sampling, lora_request=lora_request(adapter), use_tqdm=False)[
        0
    ].num_cached_tokens


def chat(conversations, adapters):
    from vllm import SamplingParams

    requests = [lora_request(each) for each in adapters]
    outputs = llm.chat(conversations, SamplingParams(max_tokens=1), use_tqdm=False, lora_request=requests)
    return [output.prompt_token_ids for output in outputs]


def pool(task, inputs, adapters, as_probabilities):
    from vllm import PoolingParams

    requests = [lora_request(adapter) for adapter in adapters]
    if as_probabilities:
        return [
            result.outputs.probs for result in llm.classify(inputs, lora_request=requests, use_tqdm=False)
        ]
    names = ("normalize",) * (task == "embed") + ("use_activation", "activation")
    params = PoolingParams(**{next(name for name in names if name in PoolingParams.__struct_fields__): False})
    results = llm.encode(inputs, params, pooling_task=task, lora_request=requests, use_tqdm=False)
    return [result.outputs.data.tolist() for result in results]


def add(adapter):
    llm.llm_engine.add_lora(lora_request(adapter))


def model_runner():
    engine = llm.llm_engine
    executor = getattr(engine, "model_executor", None) or engine.engine_core.engine_core.model_executor
    return executor.driver_worker.model_runner


def profile_run():
    """The dummy step that a GPU's worker runs at start-up."""
    model_runner().profile_run()


def model_module():
    return type(model_runner().model).__module__


def parameter_names():
    return [name for name, _ in model_runner().model.named_parameters()]


def reload_base(path, through):
    """Replaces the base weights by the checkpoint's at `path`."""
    from safetensors.torch import load_file

    weights = load_file(f"{path}/model.safetensors").items()
    if through == "path":
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    elif through == "workers":
        llm.collective_rpc(_reload_from_tensors, args=(path,))
    elif through == "iterator":
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
    else:  # as trainers do it, with the layers that vLLM wraps left as they are
        model_runner().model.load_weights((name, t) for name, t in weights if "_proj" not in name)


def _reload_from_tensors(worker, path):
    from safetensors.torch import load_file

    worker.reload_weights(weights_iterator=iter(load_file(f"{path}/model.safetensors").items()))


def deactivate():
    """Takes the patches off the engine's classes, before any engine is built."""
    from vllm_lora_compat.engine.process import this_process

    this_process.changes.undo()
    this_process.decision, this_process.audited_patches = None, set()


def without_patch(name):
    """Goes past the gate, which would switch the whole plugin off for a patch that it needs."""
    from vllm_lora_compat import register
    from vllm_lora_compat.engine import activation

    def decide(*arguments):
        decision = usual(*arguments)
        decision.chosen.remove(next(patch for patch in decision.chosen if patch.name == name))
        return decision

    deactivate()
    usual, activation.decide = activation.decide, decide
    register()


def remove(lora_id):
    llm.llm_engine.remove_lora(lora_id)


def list_ids():
    return set(llm.llm_engine.list_loras())


def reload(adapter):
    llm.llm_engine.add_lora(lora_request(adapter, load_inplace=True))


def cache_key():
    return llm.llm_engine.vllm_config.additional_config.get("lora_compat")


def cache_keys_of_compiled_parts():
    parts = (module for module in model_runner().model.modules() if "do_not_compile" in vars(module))
    return [part.vllm_config.additional_config.get("lora_compat") for part in parts]


def exercise_patches():
    """What each target holds at first, after two activations, after one, and after the undo."""
    from vllm_lora_compat.engine import activation
    from vllm_lora_compat.engine.compat import package
    from vllm_lora_compat.engine.compat.patching import decide
    from vllm_lora_compat.engine.table import PATCHES

    def snapshot():
        return [inspect.getattr_static(*place, None) for place in places]

    deactivate()
    decision = decide(package.version(), PATCHES)
    places = [target.probe() for patch in decision.chosen for target in patch.targets_here()]
    misnumbered = decide("0.7.2" if "admission-v0" in decision.skipped else "0.35.0", PATCHES)
    stock = snapshot()
    activation.activate()
    once = snapshot()
    activation.activate()
    twice = snapshot()
    deactivate()
    return {
        "chosen": [patch.name for patch in decision.chosen],
        "by_probing": [patch.name for patch in decide("0.1.dev1", PATCHES).chosen],
        "warning": decision.warning,
        "variants": {
            variant: [patch.name for patch in decide(package.version() + variant, PATCHES).chosen]
            for variant in (".post1", "rc1", "+cpu")
        },
        "misnumbered": [patch.name for patch in misnumbered.chosen],
        "misnumbered_warning": misnumbered.warning,
        "all_changed": all(a is not b for a, b in zip(stock, once, strict=True)),
        "idempotent": once == twice,
        "undone": snapshot() == stock,
    }


def count_replays():
    import torch

    usual = torch.cuda.CUDAGraph.replay

    def replay(graph):
        global _replays
        _replays += 1
        usual(graph)

    torch.cuda.CUDAGraph.replay = replay


def replays():
    return _replays
