import pytest
import torch

from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu.extension import USABLE_ISAS

from support import triton_fixture

pytest_plugins = ["npu_ops.compat.pytest_plugin"]
collect_ignore = ["virtual_npu"]  # see its conftest.py
REFERENCE_ONLY = [x for x in BACKENDS["reference"].kernels if x not in BACKENDS["cpu"].kernels]
QUICK_SEEDS = INTERPRETED_SEEDS = 6


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every back end, seed and slower test")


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


def force(request, monkeypatch):
    name = request.param
    monkeypatch.setenv("NPU_OPS_BACKEND", "cpu" if name in USABLE_ISAS else name)
    if name == "triton":
        marks = request.node.iter_markers("outside_limits")
        triton_fixture.use(monkeypatch, any(name in mark.args for mark in marks))
    elif name != "reference":
        monkeypatch.setenv("NPU_OPS_CPU_ISA", name)
    return name


@pytest.fixture(params=["reference", *USABLE_ISAS, *triton_fixture.NAMES])
def backend(request, monkeypatch):
    """Runs a test on the reference, on the C++ kernels of each instruction set, and on Triton."""
    return force(request, monkeypatch)


@pytest.fixture(params=USABLE_ISAS)
def isa(request, monkeypatch):
    """Runs a test on the C++ kernels of each instruction set."""
    return force(request, monkeypatch)


@pytest.fixture(params=["reference", *USABLE_ISAS])
def cpu_backend(request, monkeypatch):
    """As `backend`, for ops that have no Triton kernel."""
    return force(request, monkeypatch)


@pytest.fixture(params=["reference", USABLE_ISAS[0]])
def cpu_backend_on_best_isa(request, monkeypatch):
    """As `backend_on_best_isa`, for ops that have no Triton kernel."""
    return force(request, monkeypatch)


@pytest.fixture(params=["reference", USABLE_ISAS[0], *triton_fixture.NAMES])
def backend_on_best_isa(request, monkeypatch):
    """As `backend`, for ops with one C++ kernel for all instruction sets."""
    return force(request, monkeypatch)


def is_wanted(item, full):
    given = getattr(getattr(item, "callspec", None), "params", {})
    backends = {value for name, value in given.items() if "backend" in name or name == "isa"}
    if given.get("name") in REFERENCE_ONLY and {*backends, given.get("forced")} & {
        "cpu",
        *USABLE_ISAS,
    }:
        return False
    if not full:
        slower = backends & {"triton", *USABLE_ISAS[1:]} or item.get_closest_marker("full")
        return not slower and given.get("seed", 0) < QUICK_SEEDS
    if "triton" in backends and not triton_fixture.HAS_GPU:  # its interpreter is slow
        few = given.get("seed", 0) < INTERPRETED_SEEDS and given.get("threads", 1) == 1
        return few and not item.get_closest_marker("too_large_to_interpret")
    return True


def pytest_collection_modifyitems(config, items):
    wanted = {item: is_wanted(item, config.getoption("full")) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


def pytest_report_header():
    assert USABLE_ISAS, "the C++ kernels are not built: run scripts/test.sh"
    return "instruction sets: " + ", ".join(USABLE_ISAS)
