"""Calls of the PyPTO kernels. Each run takes seconds, so one batch holds many cases."""

import torch

from npu_ops import LightningIndexerConfigs, lightning_indexer_decode, testing

from support.inputs.indexer import assert_selects_as_oracle, random_requests, stored
from support.oracles import writers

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


def assert_prolog(given, before, results, eps=1e-6, **switches):
    """`before` holds the two caches as they were. Everything is on the CPU."""

    def assert_holds(values, scales, rows, tokens=...):
        exact = writers.rotated(rows, given["cos"], given["sin"], **switches)[tokens]
        if scales is None:
            rtol = max(torch.finfo(values.dtype).eps, 1e-5)
            return torch.testing.assert_close(values.double(), exact, rtol=rtol, atol=1e-5)
        expected = exact.abs().amax(-1).clamp(min=1e-4) / 127
        rtol = max(torch.finfo(scales.dtype).eps, 1e-5)
        torch.testing.assert_close(scales.double(), expected, rtol=rtol, atol=0)
        torch.testing.assert_close(values.double(), exact / expected[..., None], rtol=0, atol=0.501)

    query, query_scale, weights = results
    assert_holds(query, query_scale, given["query"])
    torch.testing.assert_close(weights, given["weights"].float() / query[0].numel() ** 0.5)

    caches = [given[name] for name in ("key_cache", "key_scale_cache")]
    kept = (given["slots"] >= 0) & (given["slots"] < caches[0].shape[:2].numel())
    slots = given["slots"][kept].long()
    key = writers.layer_norm(given["key"], given["norm_weight"], given["norm_bias"], eps)
    assert_holds(*(x if x is None else x.flatten(0, 1)[slots] for x in caches), key[:, None], kept)
    for cache, old in zip(caches, before, strict=True):
        if cache is not None:
            others = (x.flatten(0, 1).index_fill(0, slots, 0) for x in (cache, old))
            assert torch.equal(*others), "a row was written that no slot names"


def filled_caches(given):
    """Make a stray write visible, and return copies."""
    caches = [given[name] for name in ("key_cache", "key_scale_cache")]
    return [x if x is None else x.copy_(torch.randint(1, 99, x.shape)).clone() for x in caches]
