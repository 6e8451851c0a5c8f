"""Sizes at the stated limits work, and those past them are refused without being touched."""

import pytest
import torch

from npu_ops import ParametersInvalid, lightning_indexer, topk
from npu_ops.bench.timing import peak_bytes


def ones(*shape):
    return torch.ones(()).expand(shape)


def long_request(keys):
    """The key scales rise to one peak in the middle."""
    one = torch.ones(1, 1, 1, 1, dtype=torch.int8)
    key_scale = -(torch.arange(keys) - keys // 2).abs().float().view(1, keys, 1)
    return {
        "query": one,
        "key": one.expand(1, keys, 1, 1),
        "weights": ones(1, 1, 1),
        "key_scale": key_scale,
    }


@pytest.mark.full
def test_16m_keys_and_k_of_16384(backend):
    indices = lightning_indexer(**long_request(1 << 24), top_k=16384, sorted=False)
    assert indices.flatten().tolist() == list(range((1 << 23) - 8192, (1 << 23) + 8192))


@pytest.mark.slow
def test_the_most_keys_and_the_largest_k():
    indices = lightning_indexer(**long_request(1 << 28), top_k=1 << 20, sorted=False)
    assert torch.equal(indices.flatten(), torch.arange(1 << 20).int() + (1 << 27) - (1 << 19))


@pytest.mark.parametrize("top_k", [2048, 1 << 20])
def test_scratch_is_at_most_16_bytes_a_key(isa, top_k):
    keys = (1 << 20) + 1
    arguments = long_request(keys) | {"top_k": top_k, "out": torch.zeros(1, 1, 1, top_k).int()}
    lightning_indexer(**arguments)
    fixed_buffers = 1 << 20
    assert 0 < peak_bytes(lambda: lightning_indexer(**arguments)) <= 16 * keys + fixed_buffers


@pytest.mark.parametrize(
    ("heads", "width", "keys", "message"),
    [
        (1, 1, 2**28 + 1, "key: expected 0 to 268435456 keys a request, got 268435457"),
        (1, 1, 2**50, f"key: .*got {2**50}"),
        (65537, 1, 1, "query: expected 1 to 65536 heads, got 65537"),
        (0, 1, 1, "query: expected 1 to 65536 heads, got 0"),
        (1, 65537, 1, "query: expected 1 to 65536 channels a head, got 65537"),
        (1, 0, 1, "query: expected 1 to 65536 channels a head, got 0"),
    ],
)
def test_indexer_sizes_past_the_limits(backend, heads, width, keys, message):
    with pytest.raises(ParametersInvalid, match=message):
        lightning_indexer(ones(1, 1, heads, width), ones(1, keys, 1, width), ones(1, 1, heads))


def test_a_table_past_the_limit(backend):
    tensors = ones(1, 1, 1, 1), ones(1, 128, 1, 1), ones(1, 1, 1)
    table = torch.zeros((), dtype=torch.int32).expand(1, 2**21 + 1)
    with pytest.raises(ParametersInvalid, match=r"block_table: .*keys a request"):
        lightning_indexer(*tensors, block_table=table, key_lens=[1])


def test_topk_sizes_past_the_limits(backend):
    with pytest.raises(ParametersInvalid, match=r"scores: .*got 268435457"):
        topk(ones(2**28 + 1), 1)
    with pytest.raises(ParametersInvalid, match=r"k: .*got 1048577"):
        topk(ones(4), 2**20 + 1)
