"""The stand-in as a fixture. Enable it with `-p npu_ops.compat.pytest_plugin`, or in conftest.py:

pytest_plugins = ["npu_ops.compat.pytest_plugin"]
"""

import importlib
from collections.abc import Iterator
from types import ModuleType

import pytest

from npu_ops.compat import install


@pytest.fixture
def torch_npu(request: pytest.FixtureRequest) -> Iterator[ModuleType]:
    """What `import torch_npu` gives during the test. Parametrize it indirectly to name a chip."""
    with install(getattr(request, "param", None)):
        yield importlib.import_module("torch_npu")
