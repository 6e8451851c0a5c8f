"""AMX's registers need Linux's permission, and PyTorch uses them on the same threads."""

import subprocess
import sys

import pytest

from npu_ops.backends.cpu.extension import USABLE_ISAS

pytestmark = pytest.mark.skipif("amx" not in USABLE_ISAS, reason="this CPU has no AMX")

SCRIPT = """
import os, torch
from concurrent.futures import ThreadPoolExecutor

torch.set_num_threads(1)
earlier = ThreadPoolExecutor(1)
earlier.submit(int).result()

import npu_ops
from npu_ops import testing
from npu_ops.backends.cpu.extension import forced_isa

inputs = testing.indexer_inputs([3000], 1)
with forced_isa("scalar"):
    expected = npu_ops.lightning_indexer_scores(**inputs)

def agrees():
    return torch.equal(npu_ops.lightning_indexer_scores(**inputs), expected)

with forced_isa("amx"):
    if (child := os.fork()) == 0:
        os._exit(not agrees())
    assert os.waitpid(child, 0)[1] == 0
    assert earlier.submit(agrees).result()
    for rows in (3, 40):
        ones = torch.ones(rows, 96, dtype=torch.bfloat16)
        for _ in range(2):
            assert (ones @ torch.ones(96, 200, dtype=ones.dtype) == 96).all()
            assert agrees()
"""


def test_a_forked_child_an_earlier_thread_and_pytorch_all_share_the_registers():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=300)
