"""Bad arguments are named, with their values, before anything is written."""

import pytest
import torch

from npu_ops import ParametersInvalid, lightning_indexer, lightning_indexer_scores

from support.inputs.indexer import random_requests, stored


def good(layout="BSND", page_size=8):
    """2 requests of 3 queries, 4 heads of 32, and 20 and 9 keys in 5 pages."""
    return stored(random_requests([20, 9], [3, 3]), layout, page_size)


def int8(*shape):
    return torch.zeros(shape, dtype=torch.int8)


SHARED = [
    ({"query": None}, "query: expected a tensor, got NoneType"),
    ({"query": int8(2, 3, 4, 32).numpy()}, "query: expected a tensor, got ndarray"),
    ({"query": int8(6, 4, 32)}, r"query: expected 4 dimensions .*got shape \[6, 4, 32\]"),
    ({"query": int8(2, 3, 4, 32).double()}, "query: expected dtype .*got torch.float64"),
    ({"query": int8(2, 3, 4, 32).short()}, "query: expected dtype .*got torch.int16"),
    ({"query": int8(2, 3, 4, 32).byte()}, "query_scale: expected .*since a uint8 query is MXFP4"),
    ({"query": int8(2, 3, 4, 32).to_sparse()}, "query: expected a dense tensor"),
    ({"key": int8(5, 8, 1, 32).half()}, "key: expected dtype torch.int8, got torch.float16"),
    ({"key": int8(5, 8, 2, 32)}, r"key: expected shape \[5, 8, 1, 32\], got \[5, 8, 2, 32\]"),
    ({"key": int8(5, 8, 1, 31)}, r"key: .*got \[5, 8, 1, 31\]"),
    ({"key": int8(5, 8, 32)}, "key: expected 4 dimensions .*block_table"),
    ({"key": int8(5, 8, 1, 32).to("meta")}, "key: expected device cpu.*got meta"),
    ({"weights": torch.ones(2, 3, 5)}, r"weights: expected shape \[2, 3, 4\], got \[2, 3, 5\]"),
    ({"weights": int8(2, 3, 4)}, "weights: expected dtype .*got torch.int8"),
    ({"query_scale": torch.ones(2, 3, 4, 1)}, r"query_scale: .*got \[2, 3, 4, 1\]"),
    ({"query_scale": 0.5}, "query_scale: expected a tensor, got float 0.5"),
    ({"key_scale": torch.ones(4, 8, 1)}, r"key_scale: expected shape \[5, 8, 1\]"),
    ({"key_lens": None}, "key_lens: expected each request's length"),
    ({"key_lens": [20]}, r"key_lens: expected shape \[2\], got \[1\]"),
    ({"key_lens": [20.0, 9.0]}, "key_lens: expected dtype .*got torch.float32"),
    ({"key_lens": [20, -1]}, r"key_lens\[1\]: expected a length from 0 to 24, got -1"),
    ({"key_lens": [25, 9]}, r"key_lens\[0\]: .*got 25"),
    ({"key_lens": [20, 2**32 + 9]}, r"key_lens\[1\]: .*got 4294967305"),
    ({"key_lens": [20, 2**70]}, "key_lens: .*64-bit"),
    ({"key_lens": "20"}, "key_lens: expected a tensor or"),
    ({"query_lens": [3, 4]}, r"query_lens\[1\]: expected a length from 0 to 3, got 4"),
    ({"query_lens": [-(2**63), 3]}, r"query_lens\[0\]: .*got -9223372036854775808"),
    ({"block_table": [[0, 1, 2]]}, r"block_table: expected shape \[2, pages\], got \[1, 3\]"),
    ({"block_table": [[0, 1, 2], [3]]}, "block_table: .*rectangular"),
    ({"block_table": torch.zeros(2, 3)}, "block_table: expected dtype"),
    ({"block_table": [[0, 1, 5], [3, 4, 0]]}, r"block_table\[0, 2\]: .*0 to 4.*got 5"),
    ({"block_table": [[0, 1, 2], [3, -1, 0]]}, r"block_table\[1, 1\]: .*got -1"),
    ({"block_table": [[0, 1, 2], [2**32, 4, 0]]}, r"block_table\[1, 0\]: .*got 4294967296"),
    ({"block_table": None}, "key: expected 2 requests.*got 5"),
    ({"key_ranges": torch.zeros(2, 3).int()}, r"key_ranges: expected shape \[2, 3, 2\]"),
    ({"key_ranges": [[[0, 5]] * 3, [[0, 5], [-1, 5], [0, 5]]]}, r"key_ranges\[1, 1, 0\].*got -1"),
    ({"layout": "BSH"}, "layout: expected one of BSND, BNSD, TND, got 'BSH'"),
    ({"rounding": "fp16"}, "rounding: expected one of fp32, ascend, fast, got 'fp16'"),
    ({"causal": "no"}, "causal: expected True or False, got str 'no'"),
    ({"backend": "cuda"}, "backend: expected one of .*got 'cuda'"),
]
SELECTING = [
    ({"top_k": -1}, "top_k: expected 0 to 1048576 positions, got -1"),
    ({"top_k": 2**70}, f"top_k: .*got {2**70}"),
    ({"top_k": 8.0}, "top_k: expected an integer, got float 8.0"),
    ({"top_k": True}, "top_k: expected an integer"),
    ({"sorted": None}, "sorted: expected True or False"),
]


@pytest.mark.parametrize(("change", "message"), SHARED + SELECTING)
def test_selecting(backend, change, message):
    out = torch.full((2, 3, 1, 8), 77, dtype=torch.int32)
    for target in (None, out):
        with pytest.raises(ParametersInvalid, match=message):
            lightning_indexer(**good() | {"top_k": 8, "out": target} | change)
    assert (out == 77).all()


@pytest.mark.parametrize(("change", "message"), SHARED)
def test_scoring(backend, change, message):
    out = torch.full((2, 3, 1, 24), 77.0)
    with pytest.raises(ParametersInvalid, match=message):
        lightning_indexer_scores(**good() | change, out=out)
    assert (out == 77).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_lens": None}, "query_lens: expected each request's length"),
        ({"query_lens": [3, 6]}, "query_lens: .*not cumulative.*at most 6, got a sum of 9"),
        ({"key_lens": [20, 29]}, "key_lens: .*not cumulative.*at most 29, got a sum of 49"),
        ({"key_lens": [2**62, 2**62]}, r"key_lens\[0\]"),
        ({"key_lens": [0, 20, 29]}, r"key_lens: expected shape \[2\], got \[3\]"),
    ],
)
def test_packed_lengths(backend, change, message):
    with pytest.raises(ParametersInvalid, match=message):
        lightning_indexer(**good("TND", None) | change)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(2, 3, 1, 8).long(), "out: expected dtype torch.int32, got torch.int64"),
        (torch.zeros(2, 3, 8).int(), r"out: expected shape \[2, 3, 1, 8\], got \[2, 3, 8\]"),
        (torch.zeros(1, 3, 1, 8).int().expand(2, 3, 1, 8), "out: .*do not overlap"),
        (torch.zeros(2, 3, 1, 8).int().to("meta"), "out: expected device cpu"),
        ([], "out: expected a tensor, got list"),
    ],
)
def test_wrong_out(backend, out, message):
    with pytest.raises(ParametersInvalid, match=message):
        lightning_indexer(**good(), top_k=8, out=out)


def test_ascend_rounding_needs_int8(backend):
    arguments = stored(random_requests([5], [1], dtype=torch.bfloat16))
    with pytest.raises(ParametersInvalid, match=r"int8, since rounding .*got torch\.bfloat16"):
        lightning_indexer(**arguments, rounding="ascend")


def test_is_a_value_error():
    assert issubclass(ParametersInvalid, ValueError)
