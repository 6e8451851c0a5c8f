import random

import pytest
import torch

from npu_ops import indexer_prolog, lightning_indexer_scores, packed_views

from support.inputs.attention import FLOATS, FP8
from support.inputs.indexer import prolog_inputs, scattered
from support.oracles import writers as writer_oracle


def assert_encodes(codes, scales, expected, power_of_two):
    """Rounding before the quantiser may move a value over a tie, but never by a whole step."""
    peak = expected.abs().amax(-1, keepdim=True)
    if scales is None:
        step = expected.abs() * torch.finfo(codes.dtype).eps
        assert ((codes - expected).abs() <= step / 2 + 1e-5 * peak).all()
        return
    _, wanted = writer_oracle.quantised(expected, codes.dtype, 1, power_of_two)
    torch.testing.assert_close(scales[..., None], wanted, rtol=1e-4, atol=0)
    step = wanted if codes.dtype == torch.int8 else (expected.abs() / 8).maximum(wanted / 512)
    assert ((codes.double() * wanted - expected).abs() <= step / 2 + 1e-5 * peak).all()


@pytest.mark.parametrize("seed", range(50))
def test_random_calls_match_the_oracle(backend, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(pick.randint(1, 2))
    switches = {name: pick.random() < 0.5 for name in ("interleaved", "rope_last", "hadamard")}
    width = pick.choice([2, 8, 32, 128, 256] if switches["hadamard"] else [3, 20, 100, 128])
    tokens, heads = pick.choice([0, 1, 3, 20]), pick.choice([1, 3, 64])
    pairs = pick.choice([0, width // 4, width // 2, pick.randint(0, width // 2)])
    cache = pick.choice([torch.int8, FP8, pick.choice(FLOATS)])
    given = prolog_inputs(tokens, heads, width, pairs, pick.choice(FLOATS), cache)
    given["slots"][torch.rand(tokens) < 0.2] = -1
    if seed % 3 == 0:
        given = {name: x if x is None else scattered(x, pick) for name, x in given.items()}
    eps, power_of_two = pick.choice([1e-6, 0.5]), pick.random() < 0.5
    query, scale, weights = indexer_prolog(**given, **switches, eps=eps, use_ue8m0=power_of_two)

    def rotated(rows):
        return writer_oracle.rotated(rows, given["cos"], given["sin"], **switches)

    assert (query.dtype, scale is None) == (cache, cache.itemsize > 1)
    assert_encodes(query, scale, rotated(given["query"]), power_of_two)
    torch.testing.assert_close(weights, given["weights"].float() / (heads * width) ** 0.5)

    key = writer_oracle.layer_norm(given["key"], given["norm_weight"], given["norm_bias"], eps)
    kept, scales = given["slots"] >= 0, given["key_scale_cache"]
    slots, rows = given["slots"][kept], given["key_cache"].flatten(0, 1)
    scales = None if scales is None else scales.flatten(0, 1)[slots]
    assert_encodes(rows[slots], scales, rotated(key[:, None])[kept], power_of_two)
    assert not rows.float().index_fill(0, slots, 0).any()


@pytest.mark.parametrize(("interleaved", "moved_to"), [(False, 32), (True, 1)])
def test_a_quarter_turn_moves_channel_0_to_its_partner(backend, interleaved, moved_to):
    given = prolog_inputs(1, 1, cache=torch.float32)
    given |= {
        "query": torch.eye(128)[None, :1],
        "cos": torch.zeros(1, 32),
        "sin": torch.ones(1, 32),
    }
    query, _, _ = indexer_prolog(**given, interleaved=interleaved, hadamard=False)
    assert torch.equal(query[0, 0], torch.eye(128)[moved_to])


def test_tokens_may_be_several_axes(backend):
    given = prolog_inputs(6)
    expected = indexer_prolog(**given)
    for name in ("query", "key", "weights", "cos", "sin", "slots"):
        given[name] = given[name].unflatten(0, (2, 3))
    results = indexer_prolog(**given | {"key": given["key"][:, :, None]})
    torch.testing.assert_close([x.flatten(0, 1) for x in results], list(expected), rtol=0, atol=0)


def test_its_results_score_as_the_unquantised_indexer(backend):
    torch.manual_seed(0)
    given = prolog_inputs(64, 8, cache=torch.float32) | {"slots": torch.arange(64)}
    views = packed_views(torch.zeros(1, 64, 1, 132, dtype=torch.int8), "deepgemm_index")

    def scores(cache, scales, hadamard):
        query, query_scale, weights = indexer_prolog(
            **given | {"key_cache": cache, "key_scale_cache": scales}, hadamard=hadamard
        )
        batch = {"query_lens": [64], "key_lens": [64], "block_table": [[0]], "layout": "TND"}
        return lightning_indexer_scores(
            query, cache, weights, query_scale=query_scale, key_scale=scales, **batch
        )

    plain = scores(torch.zeros(1, 64, 1, 128), None, hadamard=False)
    torch.testing.assert_close(scores(views.values, views.scales, True), plain, rtol=0, atol=0.06)
