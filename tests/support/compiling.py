"""Engines that compile the model and replay graphs: on a GPU, or with the stand-ins for that."""

import contextlib

from tests.support import in_engine
from tests.support.machine import FOR_TRITON, GPU_DTYPE, SMALL, TRITON
from tests.support.offline import fresh_process


@contextlib.contextmanager
def compiled(base, settings, cache, habit=None, backend="eager", **options):
    """Inductor takes long on a CPU, so it runs there only if `backend` asks for it."""
    graphs = {"cudagraph_capture_sizes": [4, 16]}
    graphs |= {} if GPU_DTYPE else {"cudagraph_mode": "PIECEWISE", "backend": backend}
    usual = SMALL | FOR_TRITON | {"enforce_eager": False, "compilation_config": graphs, "max_num_seqs": 4}
    with fresh_process(settings | TRITON | {"VLLM_CACHE_ROOT": str(cache)}) as engine:
        if not GPU_DTYPE:
            engine.run(stand_in_for_graphs)
        if habit:
            engine.run(habit)
        engine.run(in_engine.start, str(base.path), usual | options)
        engine.run(in_engine.count_replays)
        yield engine


def stand_in_for_graphs():
    import graphs

    graphs.install()
