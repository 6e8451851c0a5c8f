"""All that a project adds to test its Ascend code on a CPU. `npu-ops run -m pytest` needs none."""

from collections.abc import Iterator

import pytest

from npu_ops import compat

compat.install(device=True)  # before anything imports torch_npu


@pytest.fixture(params=["A2", "A3", "A5"])
def chip(request: pytest.FixtureRequest) -> Iterator[str]:
    with compat.install(request.param, device=True):
        yield request.param
