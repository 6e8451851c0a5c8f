"""The device cannot be taken away, so these tests get processes of their own.

Name this folder or its files to run them. A run of all tests starts them from
tests/compat/test_virtual_npu.py.
"""

import pytest

from npu_ops import compat

compat.install(device=True, devices=2)


@pytest.fixture(params=["A2", "A3", "A5"])
def chip(request):
    with compat.install(request.param, device=True):
        yield request.param
