"""Bad arguments to sparse attention, the cache writers and the prolog."""

import pytest
import torch

import npu_ops

from support.errors import refused
from support.inputs.attention import random_request, stored
from support.inputs.indexer import prolog_inputs

ones = torch.ones


def positions(*last_row):
    return torch.tensor([[[[0] * len(last_row)], [last_row]]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": positions(0, 20)}, "indices[0, 1, 0, 1]: expected -1 or a position...got 20"),
        ({"indices": positions(-2)}, "indices[0, 1, 0, 0]...got -2"),
        ({"indices": positions(2**32)}, "indices...got 4294967296"),
        (
            {"indices": ones(1, 512, 1, 4).int()},
            "indices: expected shape [1, 2, 1...[1, 512, 1, 4]",
        ),
        ({"indices": ones(1, 2, 1, 4)}, "indices: expected dtype torch.int32"),
        ({"block_table": [[0, 2]]}, "block_table[0, 1]: expected a page id from 0 to 1...got 2"),
        ({"key_lens": [33]}, "key_lens[0]: expected a length from 0 to 32, got 33"),
        ({"key_lens": None}, "key_lens: expected each request's length"),
        ({"query_lens": [3]}, "query_lens[0]...got 3"),
        ({"query": ones(1, 2, 4, 32).char()}, "query: expected dtype"),
        ({"key": ones(2, 16, 3, 32)}, "key: expected a number of heads that divides the query's 4"),
        ({"key": ones(2, 16, 1, 31)}, "key: expected shape [2, 16, 1, 32], got [2, 16, 1, 31]"),
        ({"key": ones(2, 16, 1, 32).char()}, "key_scale: expected a tensor"),
        ({"key_scale": ones(2, 16, 1, 1)}, "key_scale: expected None"),
        (
            {"value": ones(2, 16, 1, 32).char(), "value_scale": ones(2, 16, 1, 5)},
            "value_scale: expected a number of groups that divides the 32 channels, got 5",
        ),
        ({"value": ones(2, 15, 1, 32)}, "value: expected shape [2, 16, 1, any]"),
        ({"value": None}, "value: expected a tensor"),
        ({"query_rope": ones(1, 2, 4, 8)}, "key_rope: expected both ropes or neither"),
        ({"sinks": ones(3)}, "sinks: expected shape [4]"),
        ({"scale": torch.nan}, "scale: expected a finite number"),
        ({"scale": "1"}, "scale: expected a number"),
        ({"out": ones(1, 2, 4, 32).half()}, "out: expected dtype torch.float32"),
    ],
)
def test_sparse_attention(backend_on_best_isa, change, message):
    given = stored([random_request(20, 2)], page_size=16) | {"scale": 1, "out": ones(1, 2, 4, 32)}
    with refused(message):
        npu_ops.sparse_attention(**given | change)
    assert (given["out"] == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((positions(8), [[1, 0]], 4), "indices[0, 1, 0, 0]: expected -1 or a position below 8"),
        ((positions(-2), [[1, 0]], 4), "indices...got -2"),
        ((positions(5), [[1, -1]], 4), "block_table[0, 1]: expected a page id...got -1"),
        ((positions(5), [[1], [0]], 4), "block_table: expected shape [1, pages]"),
        ((positions(5), [[1, 0]], 0), "page_size"),
        (([1, 2], [[1, 0]], 4), "indices: expected 4 dimensions"),
    ],
)
def test_positions_to_slots(backend_on_best_isa, arguments, message):
    with refused(message):
        npu_ops.positions_to_slots(*arguments)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": [0, 6]}, "slots[1]: expected -1 or one of the cache's 6 slots, got 6"),
        ({"slots": [0, -2]}, "slots[1]...got -2"),
        ({"slots": [[0, 1]]}, "slots: expected 1 dimensions"),
        ({"slots": [0.0, 1.0]}, "slots: expected dtype"),
        ({"slots": [0]}, "rows: expected shape [1, 4], got [2, 4]"),
        ({"rows": ones(2, 4).long()}, "rows: expected dtype"),
        ({"cache": ones(4).char().expand(2, 3, 4)}, "cache...do not overlap"),
    ],
)
def test_the_writers(backend_on_best_isa, quantised, change, message):
    given = {"cache": torch.zeros(2, 3, 4).char(), "slots": [0, 1], "rows": ones(2, 4).char()}
    if quantised:
        given |= {"scale_cache": ones(2, 3), "rows": ones(2, 4)}
    op = npu_ops.write_quantised_cache if quantised else npu_ops.write_cache
    with refused(message):
        op(**given | change)
    assert not given["cache"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": [0, 1, 2, 3, 12]}, "slots[4]...12 slots, got 12"),
        ({"cos": ones(5, 65)}, "cos: expected 0 to 64 entries a token"),
        ({"sin": ones(5, 64)}, "sin: expected shape [5, 32]"),
        ({"key": ones(5, 64)}, "key: expected shape [5, 128]"),
        ({"weights": ones(5, 3)}, "weights: expected shape [5, 4]"),
        ({"norm_bias": None}, "norm_bias: expected a tensor"),
        ({"key_scale_cache": None}, "key_scale_cache: expected a tensor"),
        ({"key_scale_cache": ones(6, 2, 1, 2)}, "key_scale_cache: expected 1 to 1 scale a key"),
        ({"key_scale_cache": ones(6, 3, 1)}, "key_scale_cache: expected shape [6, 2, 1]"),
        ({"key_cache": ones(6, 2, 1, 128).byte()}, "key_cache: expected dtype"),
        ({"eps": -1}, "eps: expected a finite number of 0 or more"),
        (prolog_inputs(width=96), "query: expected a power of two...got 96"),
    ],
)
def test_the_prolog(backend_on_best_isa, change, message):
    given = prolog_inputs()
    with refused(message):
        npu_ops.indexer_prolog(**given | change)
    assert not given["key_cache"].any()


@pytest.mark.parametrize(
    ("cache", "format", "message"),
    [
        (ones(2, 4, 1, 656).byte(), "mla", "format: expected one of deepgemm_index"),
        (ones(2, 4, 1, 656).byte(), "deepgemm_index", "cache: expected shape [2, 4, 1, 132]"),
        (ones(2, 4, 1, 656), "flashmla", "cache: expected dtype"),
        (ones(2, 4, 1, 657).byte()[..., 1:], "flashmla", "rows that start on 4 bytes"),
        (ones(2, 4, 1, 136).byte()[..., :132], "deepgemm_index", "contiguous pages"),
    ],
)
def test_packed_views(cache, format, message):
    with refused(message):
        npu_ops.packed_views(cache, format)
