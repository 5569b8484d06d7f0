import pytest
import torch
from packaging.specifiers import SpecifierSet

from tests.support.machine import GPU_DTYPE, RELEASE


def pytest_runtest_setup(item):
    if GPU_DTYPE and item.get_closest_marker("two_workers") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for mark in item.iter_markers("releases"):
        if not any(RELEASE in SpecifierSet(specifier) for specifier in mark.args):
            pytest.skip(f"only for vLLM {' or '.join(mark.args)}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, tests that share an engine stay together and the others spread out."""
    for item in items if GPU_DTYPE else ():
        if shared := {"served", "server", "engine", "generating"} & set(item.fixturenames):
            params = item.callspec.params if hasattr(item, "callspec") else {}
            item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{params.get(min(shared))}"))
