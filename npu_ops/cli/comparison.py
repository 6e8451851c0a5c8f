"""Runs one sample of an op on a back end and on the CPU reference, and compares the results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops import testing
from npu_ops._core.op import OPS
from npu_ops._core.samples import SAMPLES, Sample, copy_to
from npu_ops.ops.indexer.random_inputs import DECODE_NAMES

_SCORES = "lightning_indexer_scores"


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def is_vendor(self) -> bool:
        """The vendor's kernels have their own rounding and order, and no rule for NaN."""
        return self.backend == "torch_npu"

    def run(self, op: str, sample: Sample) -> list[Tensor]:
        """Return the op's results, and then the arguments that it wrote to."""
        given = copy_to(sample, self.device)
        results: Any = SAMPLES[op].function(**given, backend=self.backend)
        written = [given.get(each.name) for each in OPS[op].arguments if each.converter.written]
        results = [results] if isinstance(results, Tensor) else results
        parts = (x for each in written for x in (each if isinstance(each, tuple) else [each]))
        return [each.cpu() for each in (*(results or ()), *parts) if each is not None]


REFERENCE = Target("reference", "cpu")


def compare(op: str, sample: Sample, target: Target) -> None:
    """Raise AssertionError if they differ by more than rounding allows."""
    actual = target.run(op, sample)
    if op == _SCORES:
        testing.assert_scores_close(actual[0], REFERENCE.run(op, sample)[0])
    elif op.startswith("lightning_indexer"):
        _compare_selection(actual, sample, target)
    else:
        tolerance = SAMPLES[op].tolerance or 1e-6 * (target.is_vendor and "quant" in op)
        for each, expected in zip(actual, REFERENCE.run(op, sample), strict=True):
            _compare_tensor(each, expected, tolerance, may_be_mxfp4=op == "compress")


def _as_numbers(quantised: Tensor, may_be_mxfp4: bool) -> Tensor:
    """Number the values so that neighbours differ by 1, and the two zeros do not differ."""
    codes, sign = quantised.view(torch.uint8).int(), 128
    if quantised.dtype == torch.uint8 and may_be_mxfp4:  # two values in a byte
        codes, sign = torch.stack([codes % 16, codes // 16]), 8
    elif quantised.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return quantised.int() if quantised.dtype == torch.int8 else codes
    return codes.where(codes < sign, sign - codes)


def _compare_tensor(
    actual: Tensor, expected: Tensor, tolerance: float, may_be_mxfp4: bool = False
) -> None:
    if expected.itemsize == 1 and tolerance:
        # A last bit can move a quantised value by one step.
        steps = (_as_numbers(actual, may_be_mxfp4) - _as_numbers(expected, may_be_mxfp4)).abs()
        if steps.max() > 1 or steps.bool().float().mean() > 0.01:
            raise AssertionError(f"{int(steps.bool().sum())} differ, by up to {int(steps.max())}")
        return
    rtol = 2e-2 if tolerance and expected.itemsize == 2 else tolerance
    atol = rtol if rtol >= 1e-4 else 0  # sums cancel; products and quotients do not
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def _compare_selection(actual: list[Tensor], sample: Sample, target: Target) -> None:
    if "idx_query" in sample:
        requests = len(sample["act_seq_key"])
        sample = {new: sample[old] for old, new in DECODE_NAMES.items()}
        sample |= {"query_lens": [len(sample["query"]) // requests] * requests}
        sample |= {"layout": "TND", "rounding": "ascend"}
    [scores] = REFERENCE.run(
        _SCORES, {x: sample[x] for x in sample if x in OPS[_SCORES].converters}
    )
    always_fp16 = target.backend == "pypto" and sample["rounding"] != "ascend"
    rtol = 1e-2 if target.is_vendor else 2e-3 if always_fp16 else 1e-4
    in_order = sample.get("sorted", True) and not target.is_vendor
    testing.assert_valid_selection(actual[0], scores, sorted=in_order, rtol=rtol)
    for kept in actual[1:]:
        padded = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf)
        expected = padded.take_along_dim(actual[0].long() % padded.shape[-1], -1)
        testing.assert_scores_close(kept, expected, rtol=2e-3 if always_fp16 else 1e-4)
