import random as random_module

import pytest
import torch

from npu_ops import ParametersInvalid, topk

from support.inputs.indexer import scattered
from support.oracles import indexer as oracle

SPECIAL = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 1])
SPREADS = {
    "normal": torch.randn,
    "any bits": lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
    "special": lambda n: SPECIAL[torch.randint(len(SPECIAL), (n,))],
    "few values": lambda n: torch.randn(n).round(),
    "clustered": lambda n: 1 + torch.rand(n) / 10_000,
    "mostly zero": lambda n: (torch.randn(n) - 2.5).relu(),
    "mostly NaN": lambda n: (torch.randn(n) - 2.5).log(),
    "all NaN": lambda n: torch.full((n,), torch.nan),
    "rising": lambda n: torch.arange(n).float(),
    "falling": lambda n: -torch.arange(n).float(),
    "periodic": lambda n: (torch.arange(n) % 32).float(),
}
LONG_ROWS = [
    pytest.param(*x, marks=pytest.mark.too_large_to_interpret) for x in ((5000, 2048), (32768, 300))
]


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (9, 20), (700, 699), *LONG_ROWS])
def test_matches_a_full_sort(backend, spread, n, k):
    torch.manual_seed(n)
    scores = SPREADS[spread](n)
    for in_order in (True, False):
        assert topk(scores, k, sorted=in_order).tolist() == oracle.top(scores, k, None, in_order)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_strides_dtypes_and_lengths(backend, seed):
    random = random_module.Random(seed)
    torch.manual_seed(seed)
    leading = random.choice([(), (1,), (5,), (2, 3), (2, 1, 2, 1, 2), (0,)])
    n, k = random.choice([0, 1, 33, 500, 4100]), random.choice([0, 1, 17, 600])
    rows = torch.Size(leading).numel()
    dtype = random.choice([torch.float32, torch.float16, torch.bfloat16])
    scores = SPREADS[random.choice(list(SPREADS))](rows * n).to(dtype).view(rows, n)
    lengths = torch.randint(n + 1, (rows,), dtype=random.choice([torch.int32, torch.int64]))

    indices = topk(scattered(scores.view(*leading, n), random), k, lengths.view(leading))
    assert (indices.shape, indices.dtype) == ((*leading, k), torch.int32)
    expected = [oracle.top(row[:length], k) for row, length in zip(scores, lengths, strict=True)]
    assert indices.view(rows, k).tolist() == expected


def test_stays_exact_when_the_sample_misleads(isa):
    # One row in a few thousand draws a floor that too few scores reach.
    torch.manual_seed(0)
    scores = torch.randperm(40_000).float().unfold(0, 2048, 1)
    assert torch.equal(topk(scores, 128).long(), scores.topk(128).indices)


def test_minus_infinity_is_an_ordinary_score(backend):
    scores = torch.tensor([[-torch.inf, 1.0, -torch.inf, 5.0]])
    assert topk(scores, 4, [3]).tolist() == [[1, 0, 2, -1]]


def test_float64_scores_that_fp32_would_tie():
    scores = torch.tensor([1, 1 + 1e-12, 1 - 1e-12], dtype=torch.float64)
    assert topk(scores, 3, backend="reference").tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], 1), "scores: expected a tensor, got list"),
        ((torch.tensor(1.0), 1), "scores: expected 1 or more dimensions"),
        ((torch.arange(4), 1), "scores: expected dtype .*got torch.int64"),
        ((torch.ones(4), -1), "k: .*got -1"),
        ((torch.ones(2, 4), 1, [4]), r"lengths: expected shape \[2\], got \[1\]"),
        ((torch.ones(2, 4), 1, [4, 5]), r"lengths\[1\]: expected a length from 0 to 4, got 5"),
        ((torch.ones(1, 2, 4), 1, [[0, -1]]), r"lengths\[0, 1\]: .*got -1"),
        ((torch.ones(4), 1, 5), "lengths: .*got 5"),
    ],
)
def test_bad_arguments(backend, arguments, message):
    with pytest.raises(ParametersInvalid, match=message):
        topk(*arguments)


@pytest.mark.parametrize("spread", [200, 60000, 10**7])
def test_a_long_result_is_sorted_like_a_short_one(isa, spread):
    """Each spread takes another number of the radix sort's passes."""
    steps = torch.randint(spread, (50000,), generator=torch.Generator().manual_seed(0))
    scores = (steps.int() + 0x3F800000).view(torch.float32)
    expected = scores.sort(descending=True, stable=True).indices[:40000]
    assert torch.equal(topk(scores, 40000).long(), expected)
