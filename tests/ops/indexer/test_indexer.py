"""lightning_indexer and lightning_indexer_scores against the oracle."""

import pytest
import torch

from npu_ops import lightning_indexer, lightning_indexer_scores

from support.inputs.indexer import (
    DTYPES,
    KINDS,
    LAYOUTS,
    Request,
    assert_matches_oracle,
    is_exact,
    random_requests,
    scores_of,
    stored,
)


@pytest.mark.parametrize(("dtype", "rounding"), KINDS, ids=str)
@pytest.mark.parametrize("heads", [64, 32])
@pytest.mark.too_large_to_interpret
def test_v32_shape(backend, dtype, rounding, heads):
    requests = random_requests([2500, 130], [2, 1], heads, 128, dtype)
    arguments = stored(requests, "TND", page_size=128)
    exact = is_exact(backend, dtype)
    assert_matches_oracle(requests, arguments, exact=exact, top_k=2048, rounding=rounding)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [None, 1, 7, 64])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.too_large_to_interpret
def test_ragged_batch_with_junk_past_every_length(backend, layout, page_size, causal):
    requests = random_requests([70, 0, 3, 200, 9], [3, 2, 5, 11, 0])
    arguments = stored(requests, layout, page_size, spare=2)
    assert_matches_oracle(requests, arguments, exact=is_exact(backend), causal=causal)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.too_large_to_interpret
def test_prefill(backend, dtype):
    requests = random_requests([150, 90], [150, 40], 6, 48, dtype)
    arguments = stored(requests, page_size=16)
    assert_matches_oracle(requests, arguments, exact=is_exact(backend, dtype), top_k=32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [True, False])
def test_key_ranges_narrow_what_a_query_sees(backend, layout, causal):
    [request] = random_requests([500], [7])
    request.ranges = torch.tensor(
        [[0, 500], [17, 18], [400, 9999], [30, 30], [40, 20], [499, 500], [5, 250]]
    )
    arguments = stored([request], layout, page_size=32, spare=1)
    assert_matches_oracle([request], arguments, exact=is_exact(backend), causal=causal)


@pytest.mark.parametrize(
    "factors", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2], ids=str
)
def test_weights_and_scales_take_any_float_dtype(backend, factors):
    requests = random_requests([75], [2], heads=19, factors=factors)
    assert_matches_oracle(requests, stored(requests, page_size=20), exact=is_exact(backend))


def test_missing_scales_and_lengths_default(backend):
    requests = random_requests([40, 40], [3, 3])
    for request in requests:
        request.query_scale = request.key_scale = None
    arguments = stored(requests) | {"query_lens": None, "key_lens": None}
    assert_matches_oracle(requests, arguments, exact=is_exact(backend))


@pytest.mark.parametrize("top_k", [0, 1, 60, 61, 100])
@pytest.mark.parametrize("in_order", [True, False])
def test_any_k(backend, top_k, in_order):
    requests = random_requests([61], [2])
    exact = is_exact(backend)
    assert_matches_oracle(requests, stored(requests), exact=exact, top_k=top_k, in_order=in_order)


@pytest.mark.parametrize(
    ("layout", "query", "key", "result"),
    [
        ("BSND", (2, 3, 4, 8), (2, 5, 1, 8), (2, 3, 1)),
        ("BNSD", (2, 4, 3, 8), (2, 1, 5, 8), (2, 1, 3)),
        ("BSND", (0, 3, 4, 8), (0, 5, 1, 8), (0, 3, 1)),
        ("BSND", (2, 0, 4, 8), (2, 5, 1, 8), (2, 0, 1)),
    ],
)
def test_result_shapes(backend, layout, query, key, result):
    arguments = torch.ones(query), torch.ones(key), torch.ones(query[:-1])
    assert lightning_indexer(*arguments, layout=layout).shape == (*result, 2048)
    assert lightning_indexer_scores(*arguments, layout=layout).shape == (*result, 5)


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_keys_at_all(backend, layout, page_size):
    requests = random_requests([0, 0], [1, 2])
    assert_matches_oracle(requests, stored(requests, layout, page_size), exact=True)


def test_tnd_with_no_requests(backend):
    tensors = torch.ones(2, 4, 8), torch.ones(5, 1, 8), torch.ones(2, 4)
    indices = lightning_indexer(*tensors, layout="TND", query_lens=[], key_lens=[], top_k=3)
    assert indices.tolist() == [[[-1, -1, -1]]] * 2


def test_lists_and_other_letter_cases_equal_clean_input(backend):
    arguments = stored(random_requests([50, 9], [2, 1]), "TND", page_size=8)
    expected = lightning_indexer(**arguments, rounding="ascend")
    for name in ("query_lens", "key_lens", "block_table"):
        arguments[name] = arguments[name].tolist()
    actual = lightning_indexer(**arguments | {"layout": "tnd"}, rounding="Ascend")
    assert torch.equal(actual, expected)


def test_expanded_and_lazily_negated_inputs(backend):
    query, key, weights = torch.randn(1, 1, 4, 8), torch.randn(1, 30, 1, 8), torch.randn(1, 1, 4)
    views = query.expand(3, 2, 4, 8), key.expand(3, 30, 1, 8), weights.expand(3, 2, 4)
    copies = [view.contiguous() for view in views]
    expected = lightning_indexer_scores(*copies)
    torch.testing.assert_close(lightning_indexer_scores(*views), expected)
    negated = [torch._neg_view(-copy) for copy in copies]
    torch.testing.assert_close(lightning_indexer_scores(*negated), expected)


def test_requests_may_share_pages(backend):
    [request] = random_requests([24], [1])
    arguments = stored([request, request], page_size=8)
    arguments["block_table"][1] = arguments["block_table"][0]
    assert_matches_oracle([request, request], arguments, exact=is_exact(backend))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_nan_in_a_key_ranks_it_last_and_touches_no_other(backend, dtype):
    [request] = random_requests([40], [1], dtype=dtype)
    request.key[7, 3] = torch.nan
    assert scores_of([request])[0].isnan().nonzero().tolist() == [[0, 7]]
    assert lightning_indexer(**stored([request]), top_k=40).flatten()[-1] == 7


def test_a_visible_key_that_scores_minus_infinity_is_still_chosen(backend):
    key = torch.tensor([[torch.inf], [1.0], [torch.nan]])
    request = Request(torch.ones(1, 1, 1), key, -torch.ones(1, 1))
    assert lightning_indexer(**stored([request]), top_k=4).flatten().tolist() == [1, 0, 2, -1]


class TestOut:
    arguments = stored(random_requests([50, 9], [2, 1]), page_size=8)

    @pytest.mark.parametrize("step", [1, 2])
    def test_receives_the_positions(self, backend, step):
        expected, expected_scores = lightning_indexer(**self.arguments, top_k=8, return_scores=True)
        room = torch.full((2, 2, 1, 8 * step), 77, dtype=torch.int32)
        out = room[..., ::step]
        indices, scores = lightning_indexer(**self.arguments, top_k=8, return_scores=True, out=out)
        assert indices is out
        assert torch.equal(out, expected)
        assert torch.equal(scores, expected_scores)
        assert (room == 77).sum() == room.numel() - out.numel()

    @pytest.mark.parametrize("step", [1, 2])
    def test_receives_the_scores(self, backend, step):
        expected = lightning_indexer_scores(**self.arguments)
        out = torch.zeros(2, 2, 1, 56 * step)[..., ::step]
        assert lightning_indexer_scores(**self.arguments, out=out) is out
        assert torch.equal(out, expected)

    def test_may_overlap_an_input(self, backend):
        expected = lightning_indexer_scores(**self.arguments)
        out, weights = torch.zeros_like(expected), self.arguments["weights"]
        shared = out.view(-1)[: weights.numel()].view_as(weights).copy_(weights)
        lightning_indexer_scores(**self.arguments | {"weights": shared}, out=out)
        assert torch.equal(out, expected)
