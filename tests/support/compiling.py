"""Engines that compile the model and replay graphs: on a GPU, or with the stand-ins for that."""

import contextlib

from tests.support import in_engine
from tests.support.machine import FOR_TRITON, GPU_DTYPE, SMALL, TRITON
from tests.support.offline import fresh_process


@contextlib.contextmanager
def compiled(base, settings, cache, habit=None, static=None, **options):
    """With `static` adapters, as in --lora-modules, a CPU uses Inductor and its cache in place of graphs."""
    graphs = {"cudagraph_capture_sizes": [4, 16]}
    if not GPU_DTYPE:
        graphs |= {
            "cudagraph_mode": "NONE" if static else "PIECEWISE",
            "backend": "inductor" if static else "eager",
        }
    usual = SMALL | FOR_TRITON | {"enforce_eager": False, "compilation_config": graphs, "max_num_seqs": 4}
    with fresh_process(settings | TRITON | {"VLLM_CACHE_ROOT": str(cache)}) as engine:
        if not GPU_DTYPE:
            engine.run(stand_in_for_graphs)
        if static:
            engine.run(name_at_start_up, [str(adapter.path) for adapter in static])
        if habit:
            engine.run(habit)
        engine.run(in_engine.start, str(base.path), usual | options)
        engine.run(in_engine.count_replays)
        yield engine


def stand_in_for_graphs():
    import graphs

    graphs.install()


def name_at_start_up(paths):
    """Unlike a setting, this is no part of vLLM's cache key."""
    from vllm import EngineArgs

    EngineArgs._lora_compat_static = paths
