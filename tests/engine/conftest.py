import pytest
from packaging.specifiers import SpecifierSet

from tests.support.machine import RELEASE


def pytest_runtest_setup(item):
    for mark in item.iter_markers("releases"):
        if not any(RELEASE in SpecifierSet(specifier) for specifier in mark.args):
            pytest.skip(f"only for vLLM {' or '.join(mark.args)}")
