"""The indexer as DeepSeek-V4 uses it: one key for several tokens, and MXFP4."""

import random

import pytest
import torch

import npu_ops
from npu_ops import testing

from support.errors import refused
from support.inputs.indexer import scattered
from support.oracles.deepseek_v4 import from_mxfp4

E8M0 = torch.float8_e8m0fnu


@pytest.mark.parametrize("seed", range(30))
def test_a_query_sees_the_entries_that_are_finished(backend, seed):
    pick = random.Random(seed)
    ratio, causal = pick.choice([2, 3, 4, 128]), pick.random() < 0.8
    tokens = [pick.randint(0, 12 * ratio) for _ in range(3)]
    queries = [pick.randint(0, 5 if backend != "triton" else 2) for _ in tokens]
    shape = {"heads": 2, "head_dim": 32, "page_size": pick.choice([None, 1, 4])}
    dtype = pick.choice([torch.int8, torch.float32, torch.uint8])
    given = testing.indexer_inputs(
        [n // ratio for n in tokens], queries, **shape, dtype=dtype, layout="TND"
    )
    every = npu_ops.lightning_indexer_scores(**given, causal=False)[:, 0]
    later = [n - i - 1 if causal else 0 for n in queries for i in range(n)]
    total = torch.tensor(tokens).repeat_interleave(torch.tensor(queries))
    seen = ((total - torch.tensor(later).long()) // ratio)[:, None]
    expected = every.where(torch.arange(every.shape[1]) < seen, -torch.inf)[:, None]

    given |= {"key_lens": tokens, "compress_ratio": ratio, "causal": causal}
    torch.testing.assert_close(npu_ops.lightning_indexer_scores(**given), expected)
    in_order = pick.random() < 0.5
    indices = npu_ops.lightning_indexer(**given, top_k=6, sorted=in_order)
    testing.assert_valid_selection(indices, expected, sorted=in_order)


def test_the_first_entry_appears_with_its_last_token(backend):
    query, key, weights = torch.ones(1, 9, 1, 4), torch.ones(1, 2, 1, 4), torch.ones(1, 9, 1)
    given = {"key_lens": [9], "compress_ratio": 4, "top_k": 2}
    indices = npu_ops.lightning_indexer(query, key, weights, **given)
    assert indices[0, :, 0].tolist() == [[-1, -1]] * 3 + [[0, -1]] * 4 + [[0, 1]] * 2
    ranged = npu_ops.lightning_indexer(query, key, weights, **given, key_ranges=[[[1, 5]] * 9])
    assert ranged[0, :, 0, 0].tolist() == [-1] * 7 + [1] * 2


def mxfp4_inputs(keys, queries, heads, width):
    shape = {"heads": heads, "head_dim": width, "page_size": None, "seed": keys}
    return testing.indexer_inputs([keys], queries, dtype=torch.uint8, **shape)


def check_mxfp4(given):
    query, key = (from_mxfp4(given[x], given[f"{x}_scale"])[0] for x in ("query", "key"))
    weights = given["weights"][0, :, :, None].double()
    expected = (weights * (query @ key[:, 0].T).relu()).sum(1)
    sizes = (weights.abs() * (query.abs() @ key[:, 0].abs().T)).sum(1)
    hidden = torch.ones_like(expected).triu(len(key) - len(query) + 1).bool()
    actual = npu_ops.lightning_indexer_scores(**given)[0, :, 0].double()
    assert torch.equal(actual == -torch.inf, hidden)
    assert torch.equal(actual.isnan(), expected.isnan() & ~hidden)
    assert not ((actual - expected).abs() > 2e-6 * sizes)[~hidden].any()


def test_mxfp4_at_the_models_shape(backend):
    check_mxfp4(mxfp4_inputs(200, 2, 64, 128))


@pytest.mark.parametrize("seed", range(30))
def test_mxfp4_with_scales_far_apart(backend, seed):
    """The C++ kernels have one path for rows that int8 can hold, and one for the rest."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(pick.randint(1, 3))
    keys = pick.choice([1, 30, 500] if backend != "triton" else [1, 30])
    given = mxfp4_inputs(
        keys,
        pick.choice([1, 3, 10]),
        pick.choice([1, 5]),
        pick.choice([32, 96, 128, 288 if backend != "triton" else 256]),
    )
    for name in ("query", "key"):
        powers = given[f"{name}_scale"].view(torch.uint8)
        odd = torch.rand(powers.shape) < pick.choice([0, 0.05, 0.9])
        powers[odd] = torch.randint(*pick.choice([(122, 129), (80, 170)]), powers.shape).byte()[odd]
        zeros = torch.rand(powers.shape) < 0.1
        powers[zeros] = 1
        given[name].view(*powers.shape, 16)[zeros] = 0x80
        given[name] = scattered(given[name].view(torch.int8), pick).view(torch.uint8)
        given[f"{name}_scale"] = scattered(powers.view(torch.int8), pick).view(E8M0)
    check_mxfp4(given)


def test_an_mxfp4_scale_of_nan_spoils_only_its_own_row(backend):
    given = mxfp4_inputs(9, 3, 2, 64)
    given["key"][0, 2, 0, :16] = 0
    given["key_scale"].view(torch.uint8)[0, 2, 0, 0] = 255
    given["query_scale"].view(torch.uint8)[0, 1, 1, 1] = 255
    check_mxfp4(given)


def test_an_mxfp4_score_does_not_depend_on_the_other_queries(isa):
    given = mxfp4_inputs(300, 4, 8, 128) | {"causal": False}
    given["key_scale"].view(torch.uint8)[0, ::7, 0, 0] = 110
    before = npu_ops.lightning_indexer_scores(**given)
    given["query_scale"].view(torch.uint8)[0, 0, 0, 0] = 110
    assert torch.equal(npu_ops.lightning_indexer_scores(**given)[:, 1:], before[:, 1:])


def test_mxfp4_keys_are_read_in_place_from_a_packed_cache(backend):
    torch.manual_seed(0)
    keys, (query, query_scale) = (
        torch.randn(10, 1, 128),
        npu_ops.mxfp4_quant(torch.randn(1, 1, 4, 128)),
    )
    cache = npu_ops.packed_views(torch.zeros(3, 4, 1, 68, dtype=torch.uint8), "mxfp4_index")
    npu_ops.write_packed_cache(cache, [8, 9, 10, 11, *range(6)], keys)
    shared = {"weights": torch.randn(1, 1, 4), "query_scale": query_scale, "key_lens": [10]}
    paged = npu_ops.lightning_indexer_scores(
        query, cache.values, **shared, key_scale=cache.scales, block_table=[[2, 0, 1]]
    )
    key, key_scale = npu_ops.mxfp4_quant(keys[None])
    dense = npu_ops.lightning_indexer_scores(query, key, **shared, key_scale=key_scale)
    torch.testing.assert_close(paged[..., :10], dense)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_lens": [36]}, "key_lens[0]: expected a length from 0 to 35, got 36"),
        ({"key_lens": None}, "key_lens: expected each request's tokens, since compress_ratio is 4"),
        ({"compress_ratio": 0}, "compress_ratio: expected 1 to 65536, got 0"),
        ({"compress_ratio": 2.0}, "compress_ratio: expected an integer"),
        ({"key_scale": None}, "key_scale: expected a tensor...a uint8 key is MXFP4, got None"),
        ({"query_scale": None}, "query_scale: expected a tensor...uint8 query is MXFP4"),
        ({"key_scale": torch.ones(1, 8, 1, 2)}, "key_scale...float8_e8m0fnu...got torch.float32"),
        ({"key_scale": torch.ones(1, 8, 1).to(E8M0)}, "key_scale: expected shape [1, 8, 1, 2]"),
        ({"query": torch.ones(1, 1, 2, 24).byte()}, "query: expected whole groups of 32...48"),
        ({"key": torch.ones(1, 8, 1, 32).char()}, "key: expected dtype torch.uint8"),
        ({"rounding": "ascend"}, "query: expected dtype torch.int8"),
    ],
)
def test_a_bad_argument_is_named(backend_on_best_isa, change, message):
    with refused(message):
        npu_ops.lightning_indexer(**mxfp4_inputs(8, 1, 2, 64) | {"compress_ratio": 4} | change)
