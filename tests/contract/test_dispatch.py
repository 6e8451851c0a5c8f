"""Which back end runs, and what is said about it."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from npu_ops import BackendUnavailable, ParametersInvalid, describe_backend, dispatch, topk
from npu_ops.backends.cpu import extension

SCORES = torch.tensor([1.0, 3.0, 2.0])


def ran_reference(call):
    with torch.profiler.profile() as profile:
        assert call().tolist() == [1, 2]
    return any(event.name == "aten::sort" for event in profile.events())


def test_cpu_tensors_go_to_the_fastest_kernels():
    assert not ran_reference(lambda: topk(SCORES, 2))
    assert describe_backend("topk") == f"cpu (C++ kernels, {extension.USABLE_ISAS[0]})"
    assert describe_backend("TopK", "xpu:0") == "reference (plain PyTorch)"


def test_the_keyword_beats_the_environment(monkeypatch):
    assert ran_reference(lambda: topk(SCORES, 2, backend="Reference"))
    monkeypatch.setenv("NPU_OPS_BACKEND", "REFERENCE")
    assert ran_reference(lambda: topk(SCORES, 2))
    assert not ran_reference(lambda: topk(SCORES, 2, backend="cpu"))


@pytest.mark.parametrize(
    ("scores", "name", "reason"),
    [
        (SCORES, "torch_npu", "is not installed"),
        (SCORES.double(), "cpu", "float64"),
    ],
)
def test_a_forced_back_end_that_cannot_serve_says_why(scores, name, reason):
    with pytest.raises(BackendUnavailable, match=f"{name} back end cannot run topk: .*{reason}"):
        topk(scores, 2, backend=name)
    assert issubclass(BackendUnavailable, RuntimeError)


def test_the_cpu_back_end_refuses_other_devices():
    with pytest.raises(BackendUnavailable, match="takes cpu tensors, not npu"):
        dispatch.choose("topk", "npu", "cpu")


def test_falling_to_the_reference_warns_once(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert topk(SCORES.double(), 2).tolist() == [1, 2]
    [warning] = caught
    assert "slow reference" in str(warning.message)
    assert "float64" in str(warning.message)


@pytest.mark.parametrize("variable", ["NPU_OPS_BACKEND", "NPU_OPS_CPU_ISA"])
def test_an_unknown_setting_is_named(monkeypatch, variable):
    topk(SCORES, 2)
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ParametersInvalid, match=f"{variable}: expected one of .*got 'fast'"):
        topk(SCORES, 2)


@pytest.mark.parametrize(
    ("text", "on"), [("1", True), (" True\r", True), ("false", False), ("OFF", False), ("0", False)]
)
def test_checks_are_turned_on_and_off_by_the_usual_words(monkeypatch, text, on):
    monkeypatch.setenv("NPU_OPS_CHECK", text)
    assert dispatch.checks_values_on("cuda") == on


def test_an_instruction_set_that_the_cpu_lacks(monkeypatch):
    foreign = "avx2" if "neon_dotprod" in extension.USABLE_ISAS else "neon_dotprod"
    monkeypatch.setenv("NPU_OPS_CPU_ISA", foreign)
    with pytest.raises(BackendUnavailable, match=f"asks for {foreign}; this CPU has .*scalar"):
        topk(SCORES, 2)


def test_describe_backend_refuses_unknown_names():
    with pytest.raises(ParametersInvalid, match=r"op: .*got 'softmax'"):
        describe_backend("softmax")
    with pytest.raises(ParametersInvalid, match=r"device: .*got 'abacus'"):
        describe_backend("topk", "abacus")


def test_without_the_extension_the_reference_serves_and_nothing_optional_is_imported():
    program = """
import sys, torch
sys.modules["npu_ops._C"] = None
import npu_ops
from npu_ops.cli import main
assert not {"torch_npu", "pypto", "triton", "transformers", "torch._dynamo"} & set(sys.modules)
print([npu_ops.topk(torch.tensor([1.0, 3.0, 2.0]), 2).tolist() for _ in range(2)])
print([main([command]) for command in ("info", "check", "bench")])
"""
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], env=no_gpu, capture_output=True, text=True
    )
    assert done.stdout.startswith("[[1, 2], [1, 2]]\n"), done.stderr
    assert done.stdout.endswith("[0, 1, 2]\n")
    assert done.stderr.count("slow reference (cpu: its compiled extension did not load") == 1
