"""DeepSeek-V4's benchmarks compare work that gives the same result."""

import copy

import pytest
import torch

import npu_ops
from npu_ops.bench import compressed_attention, compressor, writers


@pytest.mark.parametrize("shape", [(128, 4, 2), (64, 128, 1)])
@pytest.mark.parametrize(("position", "tokens"), [(255, 1), (256, 256)])
def test_the_compressors_baselines(shape, position, tokens):
    ours = compressor.problem(*shape, tokens, torch.bfloat16)
    theirs = copy.deepcopy(ours)
    npu_ops.compress(**compressor.our_arguments(position, ours))
    (compressor.step_formula if tokens == 1 else compressor.prefill_formula)(position, theirs)
    assert ours.cache.any()
    torch.testing.assert_close(theirs.cache, ours.cache, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("chosen", [None, torch.tensor([200, 3, 77], dtype=torch.int32)])
def test_the_attentions_baselines(packed, chosen):
    given = compressed_attention.problem(4, 4, packed, tokens=1024)
    given.sinks.add_(5)
    expected = compressed_attention.ours(given)(chosen).float()
    for baseline in compressed_attention.baselines(given).values():
        torch.testing.assert_close(baseline(chosen).float(), expected, rtol=2e-2, atol=2e-2)


def test_the_packed_writers_baseline():
    ours, theirs = torch.zeros(2, 2, 4, 1, 640, dtype=torch.uint8)
    inputs = torch.tensor([6, 1]), torch.randn(2, 1, 512).bfloat16()
    npu_ops.write_packed_cache(npu_ops.packed_views(ours, "ascend_v4"), *inputs)
    writers.packed_formula(theirs, *inputs)
    assert ours.any()
    assert torch.equal(theirs, ours)
