"""The promises about bits: exact products, Ascend's rounding, and results that never vary."""

import numpy as np
import pytest
import torch

from npu_ops import lightning_indexer, lightning_indexer_scores

from support.inputs.indexer import KINDS, Request, random_requests, scores_of, stored
from support.oracles import indexer as oracle


def bits(scores):
    return scores.contiguous().view(torch.int32)


def too_wide(*widths):
    return [pytest.param(width, marks=pytest.mark.outside_limits("triton")) for width in widths]


@pytest.mark.parametrize("width", [1, 2, 128, 255, 256, *too_wide(513, 4096, 65536)])
@pytest.mark.parametrize("rounding", ["fp32", "ascend"])
def test_int8_extremes_do_not_saturate(backend, width, rounding):
    extremes = torch.tensor([[-128, -128], [127, 127], [-128, 127], [127, -128]], dtype=torch.int8)
    rows = extremes.repeat(1, width)[:, :width]
    # Shuffled, since AVX2 lets neighbouring keys share a lane.
    keys = rows[torch.randperm(256, generator=torch.Generator().manual_seed(0)) % 4]
    request = Request(rows[:, None], keys, torch.ones(4, 1))
    [actual] = scores_of([request], causal=False, rounding=rounding)
    np.testing.assert_array_equal(actual, oracle.scores(request, False, rounding))


def test_every_int8_product(backend):
    codes = torch.arange(-128, 128, dtype=torch.int8)[:, None]
    [actual] = scores_of([Request(codes[:, None], codes, torch.ones(256, 1))], causal=False)
    assert torch.equal(actual, (codes.float() * codes.float().T).relu())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channel", range(4))
@pytest.mark.too_large_to_interpret
def test_every_float_code_is_read_exactly(backend, dtype, channel):
    codes = torch.arange(1 << 8 * dtype.itemsize).to(
        torch.int8 if dtype.itemsize == 1 else torch.int16
    )
    if dtype == torch.bfloat16 and backend in ("avx512_bf16", "amx"):
        codes = codes[codes & 0x7F80 != 0]  # their instructions read subnormals as zero
    rows = torch.zeros(len(codes), 4, dtype=codes.dtype)
    rows[:, channel] = codes
    rows, values = rows.view(dtype), codes.view(dtype).float()
    signs = torch.tensor([[1.0] * 4, [-1.0] * 4]).to(dtype)
    expected = torch.stack([values.relu(), (-values).relu()])

    [as_keys] = scores_of([Request(signs[:, None], rows, torch.ones(2, 1))], causal=False)
    np.testing.assert_array_equal(as_keys, expected)
    [as_queries] = scores_of(
        [Request(rows[:, None], signs, torch.ones(len(rows), 1))], causal=False
    )
    np.testing.assert_array_equal(as_queries.T, expected)


@pytest.mark.parametrize("width", [128, *too_wide(511, 512, 9000)])
def test_ascend_rounding_of_dots_up_to_the_largest(backend, width):
    # The last two channels step a dot by 1 and by 128; the others carry it through its range.
    key = torch.zeros(128 * 32, width, dtype=torch.int8)
    key[:, :-2] = -128
    key[:, -2], key[:, -1] = -torch.arange(32).repeat_interleave(128), torch.arange(128).repeat(32)
    filled = torch.tensor(np.unique(np.geomspace(1, width - 1, 40).astype(int) - 1))
    query = torch.where(torch.arange(width) < filled[:, None], -128, 0).to(torch.int8)
    query[:, -2], query[:, -1] = -128, 1
    request = Request(query[:, None], key, torch.ones(len(query), 1))
    [actual] = scores_of([request], causal=False, rounding="ascend")
    np.testing.assert_array_equal(actual, oracle.scores(request, False, "ascend"))
    assert actual.isinf().any() == (width == 9000)


def test_ascend_rounding_of_weights_at_every_fp16_tie(backend):
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves + torch.cat([halves[1:], torch.tensor([65536.0])])) / 2
    near = [ties.nextafter(torch.tensor(way)) for way in (0.0, torch.inf)]
    weights = torch.cat([halves, ties, *near, -ties, torch.tensor([1e30, torch.inf, torch.nan])])
    one = torch.ones(1, 1, dtype=torch.int8)
    request = Request(one.expand(len(weights), 1, 1), one, weights[:, None])
    [actual] = scores_of([request], causal=False, rounding="ascend")
    np.testing.assert_array_equal(actual[:, 0], weights.half().float())


@pytest.mark.parametrize(("dtype", "rounding"), KINDS, ids=str)
def test_bits_ignore_threads_pages_layout_and_neighbours(isa, dtype, rounding):
    before, request, after = random_requests([300, 3500, 77], [1, 3, 2], 13, 72, dtype)
    torch.set_num_threads(1)
    [expected] = scores_of([request], rounding=rounding)
    for threads, page_size, layout in [(2, 1, "TND"), (3, 100, "BNSD"), (7, None, "TND")]:
        torch.set_num_threads(threads)
        _, actual, _ = scores_of([before, request, after], layout, page_size, rounding=rounding)
        assert torch.equal(bits(actual), bits(expected))


def test_bits_ignore_flush_denormal(isa):
    [request] = random_requests([3000], [1], 16, 128)
    request.key_scale *= 1e-44
    arguments = stored([request])
    expected = lightning_indexer_scores(**arguments)
    assert 0 < expected.abs().median() < torch.finfo().smallest_normal
    torch.set_flush_denormal(True)
    try:
        actual = lightning_indexer_scores(**arguments)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(bits(actual), bits(expected))


def test_zero_scores_of_either_sign_tie(backend):
    key_scale = torch.tensor([-1.0, 1.0, -1.0, 1.0])
    request = Request(torch.zeros(1, 1, 2), torch.ones(4, 2), torch.ones(1, 1), None, key_scale)
    indices, scores = lightning_indexer(**stored([request]), top_k=3, return_scores=True)
    assert indices.flatten().tolist() == [0, 1, 2]
    assert bits(scores).flatten().tolist() == [0, 0, 0]
