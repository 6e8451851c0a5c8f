import pytest
import torch

from npu_ops.backends.cpu.extension import USABLE_ISAS

pytest_plugins = ["npu_ops.compat.pytest_plugin"]


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch):
    for name in (
        "NPU_OPS_BACKEND",
        "NPU_OPS_CPU_ISA",
        "NPU_OPS_CHECK",
        "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE",
    ):
        monkeypatch.delenv(name, raising=False)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def force(monkeypatch, name):
    monkeypatch.setenv("NPU_OPS_BACKEND", "reference" if name == "reference" else "cpu")
    if name != "reference":
        monkeypatch.setenv("NPU_OPS_CPU_ISA", name)
    return name


@pytest.fixture(params=["reference", *USABLE_ISAS])
def backend(request, monkeypatch):
    """Runs a test on the reference, and on the C++ kernels of each instruction set."""
    return force(monkeypatch, request.param)


@pytest.fixture(params=USABLE_ISAS)
def isa(request, monkeypatch):
    """Runs a test on the C++ kernels of each instruction set."""
    return force(monkeypatch, request.param)


@pytest.fixture(params=["reference", USABLE_ISAS[0]])
def path(request, monkeypatch):
    """Runs a test on the reference and on C++, for ops with one kernel for all instruction sets."""
    return force(monkeypatch, request.param)


def pytest_report_header():
    assert USABLE_ISAS, "the C++ kernels are not built: run scripts/test.sh"
    return "instruction sets: " + ", ".join(USABLE_ISAS)
