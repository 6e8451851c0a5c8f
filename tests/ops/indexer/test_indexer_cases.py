"""Inputs that broke other implementations."""

import mmap

import pytest
import torch

from npu_ops import ParametersInvalid, lightning_indexer, lightning_indexer_scores, topk
from npu_ops.bench.timing import peak_bytes

from support.inputs.indexer import KINDS, Request, random_requests, stored
from support.oracles import indexer as oracle


def select_by_indexer(scores, k):
    ones = torch.ones(1, 1, 1, 1)
    key = ones.expand(1, len(scores), 1, 1)
    return lightning_indexer(ones, key, ones[0], key_scale=scores.view(1, -1, 1), top_k=k).flatten()


@pytest.fixture(params=[topk, select_by_indexer])
def select(request):
    return request.param


@pytest.mark.parametrize("spacing", [2**-18, 2**-23])
@pytest.mark.too_large_to_interpret
def test_distinct_scores_packed_closely(backend, select, spacing):
    torch.manual_seed(0)
    scores = 1 + torch.randperm(65536) * spacing
    assert len(scores.unique()) == 65536
    assert select(scores, 2048).tolist() == scores.argsort(descending=True)[:2048].tolist()


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("count", [4096, 100_000])
@pytest.mark.too_large_to_interpret
def test_ties_fill_up_with_the_lowest_positions(backend, select, threads, count):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    winners = torch.randperm(count)[:100]
    scores = torch.zeros(count).index_put((winners,), torch.arange(100.0, 0, -1))
    expected = winners.tolist() + (scores == 0).nonzero().flatten()[:1948].tolist()
    for _ in range(3):
        assert select(scores, 2048).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_identical_keys_give_the_same_rows_whole_and_in_slices(backend, dtype):
    [request] = random_requests([1], [1024], heads=2, width=8, dtype=dtype)
    query, weights, key = (
        request.query[None],
        request.weights[None],
        request.key.expand(1, 8192, 1, 8),
    )
    whole = lightning_indexer(query, key, weights)
    slices = [
        lightning_indexer(
            query[:, end - 128 : end], key, weights[:, end - 128 : end], key_lens=[7168 + end]
        )
        for end in range(128, 1025, 128)
    ]
    assert torch.equal(torch.cat(slices, 1), whole)
    assert (whole == torch.arange(2048)).all()


def test_nan_comes_last_and_positions_stay_distinct(backend, select):
    nan = torch.nan
    scores = torch.tensor([nan, -nan, -3.0, nan, nan, 2.0, -nan, nan])
    assert select(scores, 4).tolist() == [5, 2, 0, 1]


def test_a_short_and_an_empty_request(backend):
    arguments = stored(random_requests([5, 0], [2, 2]), page_size=4)
    rows = lightning_indexer(**arguments, top_k=8, sorted=False).view(4, 8).tolist()
    assert rows == [[0, 1, 2, 3] + [-1] * 4, [0, 1, 2, 3, 4] + [-1] * 3, [-1] * 8, [-1] * 8]


def test_a_negative_length_is_an_error(backend):
    with pytest.raises(ParametersInvalid, match=r"key_lens\[0\].*got -2"):
        lightning_indexer(**stored(random_requests([5], [1])) | {"key_lens": [-2]})


def test_a_bad_page_matters_only_when_used(backend):
    arguments = stored(random_requests([256], [1]), page_size=128) | {"block_table": [[0, 2]]}
    with pytest.raises(ParametersInvalid, match=r"block_table\[0, 1\].*got 2$"):
        lightning_indexer(**arguments | {"key_lens": [129]})
    indices = lightning_indexer(**arguments | {"key_lens": [128]}, top_k=129, sorted=False)
    assert indices.flatten().tolist() == [*range(128), -1]


@pytest.mark.parametrize(("dtype", "rounding"), KINDS, ids=str)
def test_relu_comes_before_the_head_sum(backend, dtype, rounding):
    query, key = torch.eye(2)[None].to(dtype), torch.tensor([[3, -5], [1, 1]]).to(dtype)
    arguments = stored([Request(query, key, torch.ones(1, 2))])
    assert lightning_indexer(**arguments, top_k=1, rounding=rounding).item() == 0


@pytest.mark.parametrize("page_stride", [2**31 + 128, 2**32 + 128])
def test_pages_gigabytes_apart_are_read_in_place(backend, page_stride):
    arguments = stored(random_requests([3 * 128], [1], 4, 128), page_size=128)
    expected = lightning_indexer_scores(**arguments)
    # Untouched pages of an anonymous map take no memory. 0x4000 is MAP_NORESERVE.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
    room = torch.frombuffer(mmap.mmap(-1, 2 * page_stride + 128 * 128, flags), dtype=torch.int8)
    far = room.as_strided((3, 128, 1, 128), (page_stride, 128, 128, 1)).copy_(arguments["key"])
    assert torch.equal(lightning_indexer_scores(**arguments | {"key": far}), expected)


def test_a_strided_cache_is_not_copied(backend):
    arguments = stored(random_requests([3 * 128], [1], 4, 128), page_size=128)
    expected = lightning_indexer(**arguments)
    cache = torch.zeros(8192, 2, 128, 1, 128, dtype=torch.int8)[:, 0]  # 128 MiB if compacted
    cache[:3] = arguments["key"]
    arguments |= {"key": cache, "key_scale": arguments["key_scale"].repeat(2731, 1, 1)[:8192]}
    results = []
    assert peak_bytes(lambda: results.append(lightning_indexer(**arguments))) < 16 << 20
    assert torch.equal(results[0], expected)


def check_long_prefill(queries, most_bytes):
    [request] = random_requests([131072], [queries], heads=4, width=4)
    arguments, results = stored([request], page_size=128), []
    assert peak_bytes(lambda: results.append(lightning_indexer(**arguments))) < most_bytes
    last = Request(
        request.query[-1:],
        request.key,
        request.weights[-1:],
        request.query_scale[-1:],
        request.key_scale,
    )
    scores = torch.from_numpy(oracle.scores(last)[0])
    chosen = scores[results[0][0, -1, 0].long()]
    torch.testing.assert_close(chosen, scores.topk(2048).values)


@pytest.mark.full
def test_the_score_matrix_is_never_held_whole(isa):
    torch.set_num_threads(2)
    queries = 512 if isa == "scalar" else 4096  # whole, it would take 256 MiB or 2 GiB
    check_long_prefill(queries, 64 << 20)


@pytest.mark.slow
def test_4096_queries_of_131072_keys_fit_a_gibibyte(backend):
    check_long_prefill(4096, 1 << 30)
