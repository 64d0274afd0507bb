"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import sys
from pathlib import Path

import pytest

if sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]  # Triton has no build for other systems


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker("triton")
            item.add_marker(pytest.mark.filterwarnings("ignore:All-NaN"))  # in a bucket's padding
