"""`check --vendor` pointed at the virtual NPU, and what only the device can show of an operator."""

import pytest
import torch
import torch_npu

from npu_ops import compat
from npu_ops.cli import main, vendor_check
from npu_ops.compat.device.operators import OPERATORS
from npu_ops.compat.device.operators.samples import samples_of
from npu_ops.compat.device.registration import register


def checked(capsys):
    code = main(["check", "--vendor"])
    rows = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines() if "::" in line]
    return code, {name.strip(): outcome.strip() for name, outcome in rows}


@pytest.mark.parametrize("chip", ["A3", "A5"])
def test_every_operator_agrees_with_itself_through_the_device(chip, capsys, monkeypatch):
    # An A5 gets the operators that an A3 lacks.
    tried = {name: x for name, x in OPERATORS.items() if ("A3" in x.chips) == (chip == "A3")}
    monkeypatch.setattr(vendor_check, "OPERATORS", tried)
    for namespace in ("_C_ascend", "custom_pypto"):
        register(namespace)
    with compat.install(chip):
        code, outcomes = checked(capsys)
    counts = {name: len(samples_of(name, chip)) for name in tried}
    assert code == 0
    assert outcomes == {
        name: f"ok on {count} of {count} samples" if count else "not run: it needs several cards"
        for name, count in counts.items()
    }


def raises(*arguments, **options):
    raise RuntimeError("call aclnnSwiGlu failed")


def unsorted_start(*arguments, **options):
    return torch.arange(64).int().expand(4, 1, 64).npu(), torch.empty(0).bfloat16().npu()


@pytest.mark.parametrize(
    ("name", "broken", "outcome"),
    [
        (
            "npu_swiglu",
            lambda x, dim=-1: torch.mul(*x.chunk(2, dim)),
            "last axis: result 0 differs",
        ),
        (
            "npu_swiglu",
            lambda x, dim=-1: x.clone(),
            "last axis: result 0 is torch.bfloat16 [6, 128]",
        ),
        ("npu_swiglu", raises, "last axis: the card raised RuntimeError: call aclnnSwiGlu failed"),
        ("batch_matmul_transpose", lambda *_: None, "bfloat16: tensor_c differs"),
        ("npu_lightning_indexer", unsorted_start, "paged: result 0 differs in 4 of 4"),
    ],
)
def test_a_broken_operator_is_named(name, broken, outcome, capsys, monkeypatch):
    sound = "npu::npu_rms_norm"
    few = {each: OPERATORS[each] for each in (sound, f"npu::{name}")}
    monkeypatch.setattr(vendor_check, "OPERATORS", few)
    library = torch.library.Library("npu", "IMPL")
    library.impl(name, broken, "PrivateUse1")
    try:
        with compat.install("A2"):
            code, outcomes = checked(capsys)
    finally:
        library._destroy()
    assert code == 1
    assert outcomes[f"npu::{name}"].startswith(f"FAILED: {outcome}")
    assert outcomes[sound] == "ok on 2 of 2 samples"


def on_the_device(name, label):
    [given] = (x.arguments for x in samples_of(name) if x.label == label)
    return {name: x.npu() if torch.is_tensor(x) else x for name, x in given.items()}


def test_a_weight_that_is_not_nz_is_refused():
    given = on_the_device("npu::npu_mla_prolog_v3", "bfloat16")
    with pytest.raises(RuntimeError, match="weight_dq: expected the NZ format"):
        torch_npu.npu_mla_prolog_v3(**given)


def test_the_caches_come_back_without_a_copy():
    given = on_the_device("npu::npu_kv_rmsnorm_rope_cache", "PA")
    results = torch_npu.npu_kv_rmsnorm_rope_cache(**given)
    assert results[1].data_ptr() == given["ckv_cache"].data_ptr()
