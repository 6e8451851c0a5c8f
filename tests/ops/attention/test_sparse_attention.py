import random

import pytest
import torch

from npu_ops import lightning_indexer, positions_to_slots, sparse_attention, testing

from support.inputs.attention import (
    FLOATS,
    FP8,
    assert_attends_as_oracle,
    mla_request,
    packed,
    random_request,
    stored,
)
from support.inputs.indexer import LAYOUTS, scattered


@pytest.mark.parametrize("seed", range(80))
def test_random_calls_match_the_oracle(backend, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(pick.randint(1, 3))
    groups, kv_heads = pick.choice([1, 1, 2, 3]), pick.choice([1, 1, 2, 3])
    dtype = pick.choice([*FLOATS, torch.bfloat16])
    shape = {
        "kv_heads": kv_heads,
        "heads": kv_heads * pick.choice([1, 2, 3, 5, 16, 19, 33]),
        "width": groups * pick.choice([1, 7, 16, 32, 40]),
        "value_width": pick.choice([None, groups * pick.choice([1, 9, 32, 48])]),
        "rope": pick.choice([0, 0, 5, 16]),
        "k": pick.choice([0, 1, 12, 64, 65, 300]),
        "dtype": dtype,
        "cache_dtype": pick.choice([dtype, dtype, torch.int8, FP8, pick.choice(FLOATS)]),
        "groups": groups,
    }
    requests = [
        random_request(pick.choice([0, 1, 9, 150, 150]), pick.choice([0, 1, 1, 3]), **shape)
        for _ in range(pick.randint(1, 3))
    ]
    storage = pick.choice([None, 1, 16]), pick.randint(0, 2), pick.choice([torch.int32, torch.long])
    given = stored(requests, pick.choice(LAYOUTS), *storage)
    if pick.random() < 0.3:
        given = {name: x if name == "layout" else scattered(x, pick) for name, x in given.items()}
        given["value"] = given["value" if shape["value_width"] else "key"]
    sinks = pick.choice([None, torch.randn(shape["heads"]) * 3])
    scale = pick.choice([1, -1]) * shape["width"] ** -0.5
    assert_attends_as_oracle(requests, given, scale, causal=pick.random() < 0.7, sinks=sinks)


@pytest.mark.parametrize(("heads", "threads"), [(128, 1), (16, 3), (1, 2)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_mla_at_its_true_size(backend, dtype, heads, threads):
    torch.set_num_threads(threads)
    torch.manual_seed(heads)
    requests = [mla_request(700, 1, heads=heads, k=600, dtype=dtype)]
    assert_attends_as_oracle(requests, stored(requests, "TND", 64, spare=1), 576**-0.5)


@pytest.mark.parametrize("code", [torch.int8, FP8], ids=str)
def test_both_656_byte_rows_give_the_same_output(backend, code):
    torch.manual_seed(0)
    requests = [mla_request(n, 2, heads=16, k=70, cache_dtype=code) for n in (130, 5)]
    given = stored(requests, "BSND", 64, spare=1)
    flashmla, ascend = (packed(given, name) for name in ("flashmla", "ascend_mla"))
    assert_attends_as_oracle(requests, flashmla, 0.04)
    assert torch.equal(
        sparse_attention(**flashmla, scale=0.04), sparse_attention(**ascend, scale=0.04)
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("heads", [2, 16])
def test_the_value_may_be_the_keys_first_channels(backend, dtype, heads):
    torch.manual_seed(0)
    [request] = requests = [random_request(90, 2, heads=heads, width=72, k=70, dtype=dtype)]
    given = stored(requests, page_size=16)
    request.value = request.key[..., :40]
    assert_attends_as_oracle(requests, given | {"value": given["key"][..., :40]}, 0.1)


def test_minus_one_is_skipped_wherever_it_stands(backend):
    key, value = torch.randn(2, 1, 5, 1, 8)
    indices = [[[[-1] * 16 + [3]], [[-1] * 17]]]
    out, lse = sparse_attention(torch.randn(1, 2, 1, 8), key, value, indices, 1.0, return_lse=True)
    torch.testing.assert_close(out[0, 0], value[0, 3])
    assert not out[0, 1].any()
    assert lse[0, 1] == -torch.inf


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("heads", [1, 16])
def test_nan_in_rows_that_are_not_attended_changes_nothing(backend, dtype, heads):
    query = torch.randn(1, 2, heads, 32).to(dtype)
    key = torch.randn(1, 9, 1, 32).to(dtype)
    indices = [[[[8, -1, 2, 5]], [[-1, 5, 2, -1]]]]  # the first query does not see key 8
    poisoned = torch.full_like(key, torch.nan)
    poisoned[:, [2, 5]] = key[:, [2, 5]]
    clean, dirty = (sparse_attention(query, each, each, indices, 0.2) for each in (key, poisoned))
    assert torch.equal(clean, dirty)


@pytest.mark.parametrize("heads", [1, 16])
def test_a_nan_that_is_attended_shows(backend, heads):
    key = torch.randn(1, 4, 1, 32)
    key[0, 2, 0, 0] = torch.nan
    out = sparse_attention(
        torch.ones(1, 2, heads, 32), key, key, [[[[1, 2]], [[0, 1]]]], 1.0, causal=False
    )
    assert out[0, 0].isnan().all()
    assert out[0, 1].isfinite().all()


@pytest.mark.parametrize(("heads", "k"), [(1, 5), (16, 300)])
@pytest.mark.parametrize("sink", [None, 0.0])
def test_infinite_logits(backend, heads, k, sink):
    """The queries see only -inf; one finite logit; +inf; and no key."""
    torch.set_num_threads(3)
    query, key = torch.ones(1, 4, heads, 512).bfloat16(), torch.ones(1, 3, 1, 512).bfloat16()
    rope = {"query_rope": query[..., :64], "key_rope": torch.zeros(1, 3, 1, 64).bfloat16()}
    rope["key_rope"][0, :, 0, 0] = torch.tensor([-torch.inf, 0, torch.inf])
    indices = torch.zeros(1, 4, 1, k, dtype=torch.int32)
    indices[0, 1, 0, -1], indices[0, 2, 0, 2], indices[0, 3] = 1, 2, -1
    options = {"sinks": None if sink is None else torch.zeros(heads), "return_lse": True}
    out, lse = sparse_attention(query, key, key, indices, 0.125, **rope, causal=False, **options)
    expected = torch.tensor([[torch.nan, -torch.inf], [1, 64], [torch.nan] * 2, [0, -torch.inf]])
    for actual, column in zip((out[0].float(), lse[0, ..., None]), expected.T, strict=True):
        torch.testing.assert_close(actual, column[:, None, None].expand_as(actual), equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_empty_batch_may_be_described_by_empty_lists(backend_on_best_isa, layout):
    shape = (0, 4) if layout == "TND" else (0, 4, 4)
    query, pages = torch.ones(*shape, 8), torch.ones(2, 4, 1, 8)
    batch = {"block_table": [], "query_lens": [], "layout": layout}
    indices = lightning_indexer(query, pages, query[..., 0], key_lens=[], key_ranges=[], **batch)
    assert positions_to_slots(indices, page_size=4, **batch).shape == indices.shape
    for chosen in (indices, []):
        out = sparse_attention(query, pages, pages, chosen, 1.0, key_lens=[], **batch)
        assert out.shape == query.shape


def test_huge_logits_do_not_overflow(backend):
    torch.manual_seed(0)
    [request] = requests = [random_request(200, 1, heads=16, k=200)]
    request.query, request.key = (request.query * 8).round(), (request.key * 8).round()
    assert_attends_as_oracle(requests, stored(requests), 4.0, sinks=torch.zeros(16))


def test_all_keys_selected_is_dense_attention(backend):
    query, (key, value) = torch.randn(2, 6, 10, 16), torch.randn(2, 2, 2, 10, 16)
    indices = torch.arange(10).expand(2, 2, 10, 10)
    dense = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(
        sparse_attention(query, key, value, indices, 0.25, layout="bnsd"), dense
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_indexers_output_is_taken_as_it_comes(backend, layout):
    given = testing.indexer_inputs(
        [20, 3], [2, 1], heads=2, head_dim=8, dtype=torch.float32, layout=layout, page_size=4
    )
    batch = {name: given[name] for name in ("query_lens", "key_lens", "block_table", "layout")}
    ones = torch.ones_like(given["key"])
    indices = lightning_indexer(**given, top_k=5)
    _, lse = sparse_attention(given["query"], ones, ones, indices, 0.0, **batch, return_lse=True)
    assert lse.exp().round().unique().tolist()[-2:] == [3, 5]


def test_out_may_be_strided_or_the_query(backend):
    given = stored([random_request(30, 2)])
    expected = sparse_attention(**given, scale=0.2)
    for out in (torch.zeros(1, 2, 4, 64)[..., ::2], given["query"]):
        assert sparse_attention(**given, scale=0.2, out=out) is out
        assert torch.equal(out, expected)


def test_pages_more_than_2_gib_apart_are_read_in_place(backend):
    requests = [random_request(8, 1)]
    given = stored(requests, page_size=4)
    far = torch.empty((1 << 29) + 256).as_strided((2, 4, 1, 32), ((1 << 29) + 8, 32, 32, 1))
    far.copy_(given["key"])
    assert_attends_as_oracle(requests, given | {"key": far, "value": far}, 0.2)


def test_slots_of_positions(backend_on_best_isa):
    assert positions_to_slots([[[[1, -1, -1]]]], [[3]], 64).tolist() == [[[[193, -1, -1]]]]
    assert positions_to_slots([[[[65]]]], [[0, 2**31 - 1]], 64).item() == 2**37 - 63


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [1, 7, 16])
def test_slots_find_the_rows_of_the_positions(backend_on_best_isa, layout, page_size):
    torch.manual_seed(page_size)
    requests = [random_request(keys, queries) for keys, queries in ((40, 3), (0, 1), (9, 2))]
    given = stored(requests, layout, page_size, spare=1)
    slots = positions_to_slots(
        given["indices"],
        given["block_table"],
        page_size,
        query_lens=given["query_lens"],
        layout=layout,
    )
    assert (slots.dtype, slots.shape) == (torch.int64, given["indices"].shape)
    rows = torch.cat([each.key[each.indices[each.indices >= 0]] for each in requests])
    assert torch.equal(given["key"].flatten(0, 1)[slots[slots != -1]], rows)
