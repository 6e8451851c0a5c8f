"""Calls of the PyPTO indexer. Each run takes seconds, so one batch holds many cases."""

import torch

from npu_ops import LightningIndexerConfigs, lightning_indexer_decode, testing

from support.inputs.indexer import assert_selects_as_oracle, random_requests, stored

# Tiles of 4 pages and segments of 1024 keys, so that short rows take every path.
SMALL = {
    "configs": LightningIndexerConfigs(topk_tile=128),
    "unroll_list": [2],
    "selected_count": 40,
}
SMALL_SHAPE = {"heads": 16, "width": 32, "page_size": 32}


def decode_problem(key_lens, tokens, heads=64, width=128, page_size=128):
    requests = random_requests(key_lens, [tokens] * len(key_lens), heads, width, factors=torch.half)
    return requests, page_size


def decode_arguments(requests, page_size):
    """Unused slots hold NaN, and unused table entries are far out of range."""
    given = stored(requests, "TND", page_size, spare=1)
    for name in ("query", "query_scale", "weights"):
        given[name] = given[name][:-1]
    return testing.decode_inputs(given)


def assert_decodes(requests, page_size, **options):
    given = decode_arguments(requests, page_size)
    indices = lightning_indexer_decode(**given, **options, backend="pypto")
    assert_selects_as_oracle(indices, requests, "TND", rounding="ascend", rtol=1e-6)
