"""Starts the tests of tests/virtual_npu, which cannot share a process with the others."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "virtual_npu"
# scripts/test_ascend.sh runs the rest.
FILES = [x for x in sorted(FOLDER.glob("test_*.py")) if "pytest.mark.ascend" not in x.read_text()]
SLOWER = ("test_back_ends_docs.py", "test_back_ends_examples.py", "test_back_ends_models.py")
SLOWER += (
    "test_back_ends_v4.py",
    "test_back_ends_v4_model.py",
    "test_hccl.py",
    "test_models.py",
    "test_triton.py",
)


@pytest.mark.parametrize(
    "file",
    [pytest.param(x, id=x.stem, marks=[pytest.mark.full] * (x.name in SLOWER)) for x in FILES],
)
def test_on_the_device(file, request):
    tier = ["--full"] * request.config.getoption("full")
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *tier, file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
