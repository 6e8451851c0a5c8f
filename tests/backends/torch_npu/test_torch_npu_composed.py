"""The torch_npu back end's kernels that are made of several operators, on the stand-in."""

import random

import numpy as np
import pytest
import torch

import npu_ops
from npu_ops.backends.ascend.chips import CANN_VERSIONS, CHIPS
from npu_ops.backends.torch_npu import caches
from npu_ops.backends.torch_npu.indexer import scores, topk

from support.inputs.attention import FLOATS, FP8
from support.inputs.indexer import (
    LAYOUTS,
    assert_matches_oracle,
    prolog_inputs,
    random_requests,
    scattered,
    stored,
)
from support.inputs.quantisation import awkward
from support.oracles import indexer as indexer_oracle
from support.oracles import quantisation as quant_oracle
from support.oracles import writers as writer_oracle
from support.playing import playing

seeds = pytest.mark.parametrize("seed", range(60))
SPECIAL = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1, 1, 2])


@pytest.fixture
def pick(seed, monkeypatch):
    """Forces the back end, as a chip and a CANN that follow from the seed."""
    monkeypatch.setenv("NPU_OPS_BACKEND", "torch_npu")
    torch.manual_seed(seed)
    with playing(list(CHIPS)[seed % 3], CANN_VERSIONS[::-1][seed // 3 % 3]):
        yield random.Random(seed)


@pytest.fixture
def unlucky_ties(monkeypatch):
    """The chip's top-k may prefer any of the scores that tie."""

    def last_first(scores, k):
        order = scores.flip(-1).sort(descending=True, stable=True)
        return torch.return_types.topk(
            (order[0][..., :k], scores.shape[-1] - 1 - order[1][..., :k])
        )

    monkeypatch.setattr(torch.Tensor, "topk", last_first)


@seeds
@pytest.mark.usefixtures("unlucky_ties")
def test_topk_keeps_the_rules_for_ties_and_nan(pick, monkeypatch):
    monkeypatch.setattr(topk, "_SCORES_AT_ONCE", pick.choice([100, 1 << 24]))
    n, k, in_order = pick.choice([0, 1, 40, 70]), pick.choice([0, 9, 33, 50]), pick.random() < 0.6
    given = SPECIAL[torch.randint(len(SPECIAL), (3, n))].to(pick.choice(FLOATS))
    lengths = [n, pick.randint(0, n), 0] if pick.random() < 0.7 else None
    rows = zip(given, lengths or [n] * 3, strict=True)
    expected = [indexer_oracle.top(row, k, range(length), in_order) for row, length in rows]
    assert npu_ops.topk(scattered(given, pick), k, lengths, sorted=in_order).tolist() == expected


@seeds
def test_scores_and_selections_from_them(pick, monkeypatch):
    monkeypatch.setattr(scores, "_FLOATS_AT_ONCE", pick.choice([500, 1 << 27]))
    dtype, count = pick.choice([torch.int8, FP8, *FLOATS]), pick.randint(1, 3)
    lens = [[pick.choice([0, 1, pick.randint(2, most)]) for _ in range(count)] for most in (60, 4)]
    requests = random_requests(*lens, 3, 24, dtype, seed=pick.randrange(99))
    if pick.random() < 0.5:
        for each in requests:
            each.ranges = torch.randint(0, 60, (len(each.query), 2)).sort().values
    given = stored(requests, pick.choice(LAYOUTS), pick.choice([None, 5, 16]), pick.randint(0, 2))
    if pick.random() < 0.4:
        given = {name: x if name == "layout" else scattered(x, pick) for name, x in given.items()}
    options = {"causal": pick.random() < 0.7, "in_order": pick.random() < 0.6}
    options["rounding"] = pick.choice(["fp32", "ascend"]) if dtype == torch.int8 else "fp32"
    assert_matches_oracle(requests, given, exact=False, top_k=pick.choice([7, 99]), **options)


def assert_encodes(codes, scales, expected):
    peak = expected.abs().amax(-1, keepdim=True)
    if scales is None:
        values, step = codes.double(), expected.abs() * torch.finfo(codes.dtype).eps
    else:
        _, wanted = writer_oracle.quantised(expected, codes.dtype)
        torch.testing.assert_close(scales[..., None], wanted, rtol=1e-4, atol=0)
        step = wanted if codes.dtype == torch.int8 else (expected.abs() / 8).maximum(wanted / 512)
        values = codes.double() * wanted
    assert ((values - expected).abs() <= step / 2 + 1e-5 * peak).all()


@seeds
def test_prolog(pick):
    switches = {name: pick.random() < 0.5 for name in ("interleaved", "rope_last", "hadamard")}
    tokens, pairs = pick.choice([0, 1, 6, 6]), pick.choice([0, 4, 4, 16])
    cache = pick.choice([torch.int8, FP8, torch.bfloat16])
    given = prolog_inputs(tokens, 3, 32, pairs, pick.choice(FLOATS), cache)
    given["slots"][torch.rand(tokens) < 0.3] = -1
    given["query"][:1, 0] *= 1e-6  # below the floor
    query, scale, weights = npu_ops.indexer_prolog(**given, **switches)

    def rotated(rows):
        return writer_oracle.rotated(rows, given["cos"], given["sin"], **switches)

    assert_encodes(query, scale, rotated(given["query"]))
    torch.testing.assert_close(weights, given["weights"].float() / 96**0.5)
    key = writer_oracle.layer_norm(given["key"], given["norm_weight"], given["norm_bias"], 1e-6)
    kept, scales = given["slots"] >= 0, given["key_scale_cache"]
    slots, rows = given["slots"][kept], given["key_cache"].flatten(0, 1)
    scales = None if scales is None else scales.flatten(0, 1)[slots]
    assert_encodes(rows[slots], scales, rotated(key[:, None])[kept])
    assert not rows.float().index_fill(0, slots, 0).any()


@seeds
def test_quantised_writes_go_into_packed_caches_in_place(pick):
    format = pick.choice(["deepgemm_index", "flashmla", "ascend_mla"])
    width, groups, size = (128, 1, 132) if format == "deepgemm_index" else (512, 4, 656)
    whole = torch.randint(1, 99, (3, 4, 1, size), dtype=torch.int8)
    dtype, power_of_two = pick.choice([torch.int8, FP8]), pick.random() < 0.5
    slots = pick.choice([[9, -1, 0, 6], [-1, 7, -1, -1], [-1] * 4])
    rows = torch.randn(4, 1, width) * torch.tensor([1, 1e-6, 0, 300]).view(4, 1, 1)
    expected = whole.clone()
    views, wanted = (npu_ops.packed_views(x.view(dtype), format)[:2] for x in (whole, expected))
    results = writer_oracle.quantised(rows, dtype, groups, power_of_two)
    for view, parts in zip(wanted, results, strict=True):
        for slot, part in zip(slots, parts, strict=True):
            if slot >= 0:
                view[divmod(slot, 4)] = part.view(view.shape[2:])

    npu_ops.write_quantised_cache(*views, slots, rows, use_ue8m0=power_of_two)
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize(
    ("dtype", "codes"), [(torch.int8, [0, 127, 0x81, 127]), (FP8, [0x7F, 0x7E, 0xFE, 0x7E])]
)
def test_written_nan_and_infinity_stay_out_of_the_scale(pick, dtype, codes):
    cache, scales = torch.zeros(1, 1, 4, dtype=dtype), torch.zeros(1, 1)
    rows = torch.tensor([[-torch.nan, torch.inf, -torch.inf, 127 if dtype == torch.int8 else 448]])
    npu_ops.write_quantised_cache(cache, scales, [0], rows)
    assert (cache.view(torch.uint8).flatten().tolist(), scales.item()) == (codes, 1)


@pytest.mark.parametrize("seed", range(2, 120, 3))  # A5
def test_per_token_quantisers_keep_the_floor_and_the_rule_for_nan(pick):
    x = awkward((2, 5, pick.choice([100, 128, 300])), pick.choice(FLOATS[1:]), pick)
    counts, masked = [5, 2], pick.random() < 0.5
    if masked:
        codes, scales = npu_ops.masked_per_token_quant(x, counts)
    else:
        codes, scales = npu_ops.per_token_quant_padding(x.flatten(0, 1))
        assert not scales[10:].any()
        codes, scales = codes.view(x.shape), scales[:10].unflatten(0, (2, 5))
    expected, expected_scales = quant_oracle.per_token(x, 128)
    tiny = (expected_scales == np.float32(1e-10) / np.float32(448)).repeat(128, -1)
    expected[tiny[..., : x.shape[2]]] = 0
    if masked:
        expected[1, 2:], expected_scales[1, 2:] = 0, 0
    np.testing.assert_allclose(scales, expected_scales, rtol=1e-6)
    steps = np.abs(codes.view(torch.uint8).numpy().astype(int) - expected)
    assert steps.max() <= 1
    assert steps.mean() < 0.01


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., :4],
        lambda x: x[..., 4:],  # its last row ends the storage
        lambda x: x[:, 1:3, :, 2:5],
        lambda x: x[1:, :1],
        lambda x: x[..., ::2],
        lambda x: x.transpose(0, 1),
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
)
def test_gathering_from_caches_with_gaps(view):
    cache = view(torch.arange(72.0).view(3, 4, 1, 6))
    outer, inner = torch.cartesian_prod(*map(torch.arange, cache.shape[:2])).flip(0).T
    assert torch.equal(caches.gather(cache, outer, inner), cache[outer, inner, 0])
    assert torch.equal(caches.gather_pages(cache, outer).flatten(), cache[outer].flatten())
