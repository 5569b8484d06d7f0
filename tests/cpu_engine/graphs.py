"""vLLM's own piecewise compiler, compile cache and graph capture, which its CPU platform switches off.

A stand-in graph notes each operator together with the very tensors and Python values that it was given, and
a replay calls just those. So a Python branch, a rebound buffer or a stale padding row is as wrong here as on
a GPU. Streams, the shared memory pool and full graphs have no stand-in, and Inductor's kernels go unseen.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _needs_the_host(operator, args):
    if operator is torch.ops.aten.index.Tensor:  # only a mask gives a shape that depends on values
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if _needs_the_host(operator, args):
            raise RuntimeError(f"{operator} waits for the device, which a capture does not allow")
        call = (args, kwargs or {}, operator(*args, **kwargs or {}))
        if "empty" not in operator.name():  # an allocation is no kernel
            self._calls.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return call[-1]

    def replay(self):
        for operator, args, kwargs, results in self._calls:
            for kept, fresh in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != fresh.data_ptr():
                    kept.copy_(fresh)


def install():
    """In the engine's process, before it starts. `compilation_config` then means what it does on a GPU."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu_worker import CPUWorker
    from vllm.v1.worker.workspace import init_workspace_manager

    usual_update, usual_warm_up = CpuPlatform.check_and_update_config, CPUWorker.compile_or_warm_up_model

    def update(config):
        compilation = config.compilation_config
        kept = ("backend", "cudagraph_capture_sizes", "ir_enable_torch_wrap")
        asked = {name: getattr(compilation, name) for name in kept}
        lora, config.lora_config = config.lora_config, None
        usual_update(config)
        config.lora_config = lora
        vars(compilation).update(asked, mode=CompilationMode.VLLM_COMPILE, compile_sizes=[])
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False  # CUDA's

    def warm_up(worker):
        init_workspace_manager(torch.device("cpu"))
        times = usual_warm_up(worker)
        if worker.compilation_config.cudagraph_mode:
            worker.model_runner.capture_model()
        return times

    for name, function in {
        "check_and_update_config": update,
        "support_static_graph_mode": lambda: True,
        "get_static_graph_wrapper_cls": lambda: "vllm.compilation.cuda_graph.CUDAGraphWrapper",
        "graph_pool_handle": lambda: (0, 1),
    }.items():
        setattr(CpuPlatform, name, staticmethod(function))
    CPUWorker.compile_or_warm_up_model = warm_up
    GroupCoordinator.graph_capture = lambda _group, context=None: contextlib.nullcontext(context)
    FixFunctionalizationPass.__call__ = lambda _pass, _graph: None  # it looks up CUDA's operators
    MoERunner._select_forward = lambda runner: (  # opaque to the compiler
        torch.ops.vllm.moe_forward_shared if runner._shared_experts else torch.ops.vllm.moe_forward
    )
    torch.cuda.CUDAGraph = RecordedGraph
    torch.cuda.graph = lambda graph, *_, **__: graph
    torch.ops._C.weak_ref_tensor = lambda tensor: tensor
