"""Each path of the triton back end's top-k. A misleading sample never changes a result."""

import pytest
import torch

import npu_ops

from support import triton_fixture
from support.inputs.indexer import assert_matches_oracle, random_requests, stored
from support.oracles.indexer import top

pytestmark = [
    pytest.mark.skipif(not triton_fixture.NAMES, reason="needs the extra `triton`"),
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]


def assert_selects(scores, k, sorted=False):
    expected = [top(row, k, in_order=sorted) for row in scores.float().numpy()]
    assert npu_ops.topk(scores, k, sorted=sorted).tolist() == expected


KINDS = {
    "normal": lambda x: x,
    "tied": torch.round,
    "constant": torch.zeros_like,
    "rising": lambda x: x.sort().values,
    "mostly NaN": lambda x: (x - 2.8).log(),
    "mostly -inf": lambda x: x.masked_fill(x < 2.8, -torch.inf),
    "far apart": lambda x: (x * 30).exp(),
    "bfloat16": lambda x: x.bfloat16(),
    "off a sector": lambda x: x[:, 3:-2],
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 33000), (2, 9001), (1, 6000)], ids=["parts", "list", "held"])
def test_long_rows(backend, shape, kind):
    torch.manual_seed(0)
    assert_selects(KINDS[kind](torch.randn(shape)), 200)


@pytest.mark.parametrize("keys", [32768, 16384])
@pytest.mark.parametrize("shift", [9, -9], ids=["too few pass", "too many pass"])
def test_a_misleading_sample(backend, keys, shift):
    torch.manual_seed(0)
    scores, runs, stride = torch.randn(1, keys), torch.arange(512), keys // 512
    starts = runs * stride + ((runs * runs * 633 & 1023) * (stride - 7) >> 10)
    scores[0, starts[:, None] + torch.arange(8)] += shift
    assert_selects(scores, 300)


@pytest.mark.parametrize(("keys", "k"), [(9000, 4500), (20000, 5000)])
def test_more_entries_than_the_registers_hold(backend, keys, k):
    torch.manual_seed(0)
    assert_selects(torch.randn(1, keys).round(decimals=1), k)


@pytest.mark.parametrize(("rows", "k"), [(1, 100), (3, 100), (1, 1500)])
def test_each_way_to_sort(backend, rows, k):
    torch.manual_seed(0)
    assert_selects(torch.randn(rows, 1400).round(decimals=1), k, sorted=True)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize("wave_bytes", [1, 1 << 20])
def test_groups_of_queries_end_with_their_request_and_wave(
    backend, monkeypatch, layout, wave_bytes
):
    from npu_ops.backends.triton.indexer import topk

    monkeypatch.setattr(topk, "_WAVE_BYTES", wave_bytes)
    requests = random_requests([40, 9, 30], [5, 0, 3] if layout == "TND" else [5, 3, 0])
    assert_matches_oracle(requests, stored(requests, layout, 16), exact=False, in_order=False)
