"""The GPU's benchmarks of DeepSeek-V4 give both contenders the same work. A CPU can check that."""

import pytest
import torch

from npu_ops.bench import compressor, gpu_deepseek_v4, gpu_libraries
from npu_ops.compat import flash_mla


@pytest.mark.parametrize(("requests", "tokens", "packed"), [(2, 2, True), (1, 3, False)])
def test_attention(monkeypatch, requests, tokens, packed):
    monkeypatch.setattr(gpu_libraries, "library", lambda name: flash_mla)
    ours, baselines = gpu_deepseek_v4.attention_case(requests, tokens, 64, 20, packed, context=512)
    expected = baselines["FlashMLA"]()[0].view(requests, tokens, 64, 512)
    torch.testing.assert_close(ours(), expected, rtol=2e-2, atol=2e-2)


def test_the_indexer():
    ours, baselines = gpu_deepseek_v4.indexer_case(2, 2, context=256, k=64)
    for work in (ours, *baselines.values()):
        assert (work() >= 0).sum(-1).flatten().tolist() == [63, 64] * 2


@pytest.mark.full
@pytest.mark.parametrize(("position", "tokens"), [(15, 1), (16, 8)])
def test_the_compressor(position, tokens):
    problem = compressor.problem(128, 4, 2, tokens, torch.bfloat16)
    ours, baselines = gpu_deepseek_v4.compressor_case(position, problem)
    ours()
    expected = baselines["eager"]()
    assert expected.any()
    torch.testing.assert_close(ours.keywords["cache"].view_as(expected), expected)
