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


@pytest.fixture(params=["portable", "default"] if triton_fixture.HAS_GPU else ["portable"])
def each_kernel(request, backend, monkeypatch):
    """Hopper has a kernel of its own, which the interpreter cannot run."""
    from npu_ops.backends.triton.indexer import topk

    if request.param == "portable":
        monkeypatch.setattr(topk, "has_gluon", lambda gpu: False)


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
def test_long_rows(each_kernel, shape, kind):
    torch.manual_seed(0)
    assert_selects(KINDS[kind](torch.randn(shape)), 200)


@pytest.mark.parametrize("keys", [32768, 16384])
@pytest.mark.parametrize("shift", [9, -9], ids=["too few pass", "too many pass"])
def test_a_misleading_sample(each_kernel, keys, shift):
    torch.manual_seed(0)
    scores, runs, stride = torch.randn(1, keys), torch.arange(512), keys // 512
    starts = runs * stride + ((runs * runs * 633 & 1023) * (stride - 7) >> 10)
    scores[0, starts[:, None] + torch.arange(8)] += shift
    assert_selects(scores, 300)


@pytest.mark.skipif(not triton_fixture.HAS_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("keys", [131072, 16384], ids=["cluster", "program"])
@pytest.mark.parametrize("shift", [9, 0.5, -0.5, -9])
def test_a_sample_that_misleads_hoppers_kernel(backend, keys, shift):
    """A small shift takes another attempt, and a large one a search of the whole row."""
    torch.manual_seed(0)
    scores, runs = torch.randn(1, keys), torch.arange(128)
    starts = runs * 128 + ((runs * runs * 633 & 1023) * 121 >> 10)
    scores.view(-1, 16384)[:, starts[:, None] + torch.arange(8)] += shift
    assert_selects(scores, 2048)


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


@pytest.mark.parametrize("page_size", [None, 64])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_rows_with_no_more_than_k_keys_beside_rows_with_more(backend, dtype, page_size):
    """Unsorted, the first kind is not scored."""
    requests = random_requests([133, 70], [7, 3], heads=64, width=128, dtype=dtype)
    requests[1].ranges = torch.tensor([[0, 70], [65, 69], [3, 3]])
    requests[0].ranges = torch.tensor([[0, 133]] * 7)
    given = stored(requests, "TND", page_size)
    assert_matches_oracle(requests, given, exact=False, top_k=130, in_order=False)
