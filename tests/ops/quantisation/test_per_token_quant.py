import mmap
import random as random_module

import numpy as np
import pytest
import torch

from npu_ops import (
    ParametersInvalid,
    block_dequant,
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
)
from npu_ops.bench.timing import peak_bytes

from support.inputs.indexer import scattered
from support.inputs.quantisation import INPUTS, assert_same, awkward, gaussian
from support.oracles import quantisation as oracle

VARIABLE = "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE"


def masked_with_all_live(x, *arguments, **options):
    q, scale = masked_per_token_quant(x[None], [len(x)], *arguments, **options)
    return q[0], scale[0]


@pytest.fixture(params=[per_token_quant, per_token_quant_padding, masked_with_all_live])
def one_block(request, backend):
    """Returns the bytes and the scale that an op gives for a row's first values."""

    def run(values, dtype=torch.bfloat16, **options):
        x = torch.tensor([values + [0.0] * (128 - len(values))]).to(dtype)
        q, scale = request.param(x, **options)
        return bytes(q.view(torch.uint8)[0, : len(values)].tolist()).hex(" "), scale[0, 0]

    return run


def test_the_worked_example(one_block):
    values = [3, -1.5, 1, 0.1, 0.001, 1e-5, -0.0, 0]
    codes, scale = one_block(values)
    assert (codes, scale.view(torch.int32)) == ("7e f6 71 57 22 01 80 00", 0x3BDB6DB7)
    assert one_block(values, fine_grained_range=True) == ("68 e0 5b 41 0b 00 80 00", 0.046875)


def test_a_zero_block_has_the_floors_scale(one_block):
    codes, scale = one_block([0.0, 0.0])
    assert (codes, scale.view(torch.int32)) == ("00 00", 0x2A7B5123)
    assert one_block([0.0], use_ue8m0=True) == ("00", 2**-33)


@pytest.mark.parametrize("pair", [[1.453125, 1.9375], [1.21875, 1.625]])
@pytest.mark.parametrize("dtype", INPUTS, ids=str)
def test_ties_that_a_shortcut_would_misplace(one_block, pair, dtype):
    assert one_block(pair, dtype)[0] == "7a 7e"


def test_power_of_two_scales(one_block):
    assert one_block([3.0], use_ue8m0=True) == ("7c", 2**-7)
    assert one_block([448.0], use_ue8m0=True) == ("7e", 1)
    assert one_block([448 + 2**-14], torch.float32, use_ue8m0=True) == ("76", 2)


def test_huge_values_do_not_overflow(one_block):
    assert one_block([2.0**120, 239 * 2.0**112]) == ("7e 7d", np.float32(2**120 / 448))
    assert one_block([2.0**127], fine_grained_range=True) == ("68", 2.0**121)


@pytest.mark.parametrize("special", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_nan_or_infinity_spoils_its_own_block_only(backend, special, use_ue8m0):
    x = gaussian(1, 256)
    clean_q, clean_scale = per_token_quant(x, use_ue8m0=use_ue8m0)
    x[0, 5] = special
    q, scale = per_token_quant(x, use_ue8m0=use_ue8m0)
    assert (
        q.view(torch.uint8)[0].tolist()
        == [0x7F] * 128 + clean_q.view(torch.uint8)[0, 128:].tolist()
    )
    assert scale.view(torch.int32)[0].tolist() == [0x7FC00000, clean_scale.view(torch.int32)[0, 1]]


@pytest.mark.parametrize(
    ("text", "scale"), [("1", 1 / 64), (" 2 ", 1 / 64), ("0", 1 / 448), ("", 1 / 448)]
)
def test_the_range_follows_the_environment_on_each_call(one_block, monkeypatch, text, scale):
    one_block([1.0])
    monkeypatch.setenv(VARIABLE, text)
    assert one_block([1.0])[1] == np.float32(scale)
    assert one_block([1.0], fine_grained_range=False)[1] == np.float32(1 / 448)


def test_a_setting_that_is_no_integer(monkeypatch):
    monkeypatch.setenv(VARIABLE, "true")
    with pytest.raises(ParametersInvalid, match=f"{VARIABLE}: expected an integer, got 'true'"):
        per_token_quant(torch.ones(1, 1))


def test_scale_strides_and_zeros(backend):
    for _ in range(2):  # the second call is a replay
        assert per_token_quant(torch.ones(2, 130))[1].stride() == (2, 1)
        q, scale = per_token_quant_padding(torch.ones(5, 256))
        assert (q.shape, q.dtype) == ((5, 256), torch.float8_e4m3fn)
        assert (scale.shape, scale.stride()) == ((8, 2), (1, 8))
        assert (scale != 0).tolist() == [[True, True]] * 5 + [[False, False]] * 3
        assert masked_per_token_quant(torch.ones(3, 6, 512), torch.arange(3))[1].stride() == (
            24,
            1,
            6,
        )
        q, scale = masked_per_token_quant(torch.ones(2, 4, 128), torch.tensor([1, 0]))
        assert scale.flatten().tolist() == [np.float32(1 / 448)] + [0.0] * 7
        assert q.view(torch.uint8).flatten().tolist() == [0x7E] * 128 + [0] * 7 * 128


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_strides_counts_and_outs(backend, seed):
    random = random_module.Random(seed)
    torch.set_num_threads(random.randint(1, 3))
    experts, rows = random.randint(1, 3), random.choice([0, 1, 4, 5, 30])
    width, block = random.choice([(0, 128), (500, 128), (768, 64), (9000, 256), (9, 1), (70, 999)])
    x = awkward((experts, rows, width), random.choice(INPUTS), random)
    fine, ue8m0 = random.random() < 0.3, random.random() < 0.3
    codes, scales = oracle.per_token(x, block, fine, ue8m0)

    def check(op, x, *counts, expected):
        given = scattered(x, random) if seed % 2 else x
        options = {"fine_grained_range": fine, "use_ue8m0": ue8m0}
        results = op(given, *counts, block, **options)
        assert_same(results, expected)
        out = [scattered(torch.full_like(each, 9), random) for each in results]
        assert op(given, *counts, block, **options, out=out)[1] is out[1]
        assert_same(out, expected)

    check(per_token_quant, x[0], expected=(codes[0], scales[0]))
    padded = np.pad(scales[0], ((0, -rows % 4), (0, 0)))
    check(per_token_quant_padding, x[0], expected=(codes[0], padded))

    counts = [random.choice([-3, 0, rows, 2**31 - 1, random.randint(0, rows)]) for _ in x]
    for expert, count in enumerate(counts):
        unused = expert, slice(max(count, 0), None)
        x[unused], codes[unused], scales[unused] = torch.nan, 0, 0
    counts = scattered(
        torch.tensor(counts, dtype=random.choice([torch.int32, torch.int64])), random
    )
    check(masked_per_token_quant, x, counts, expected=(codes, scales))


def test_codes_and_scales_may_share_one_packed_buffer(backend):
    x = gaussian(6, 128)
    for _ in range(2):
        packed = torch.zeros(6, 132, dtype=torch.uint8)
        out = packed[:, :128].view(torch.float8_e4m3fn), packed[:, 128:].view(torch.float32)
        per_token_quant(x, out=out)
        assert_same(out, oracle.per_token(x, 128))


def test_out_may_overlap_the_input(backend):
    x = gaussian(300, 128)
    expected = oracle.per_token(x, 128)
    codes = x.view(-1)[x.numel() // 2 :].view(torch.float8_e4m3fn).view(300, 128)
    assert_same(per_token_quant(x, out=(codes, torch.empty(300, 1))), expected)


def test_masked_rows_are_never_touched(isa):
    # The input is a shared map, whose pages become resident only when read.
    torch.set_num_threads(2)
    shape = 4, 1000, 8192
    x = torch.frombuffer(mmap.mmap(-1, 2 * torch.Size(shape).numel()), dtype=torch.bfloat16).view(
        shape
    )
    out = masked_per_token_quant(x, [0] * 4)
    touched = peak_bytes(lambda: masked_per_token_quant(x, [100] * 4, out=out))
    assert 0.08 < touched / x.nbytes < 0.15


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    rows = 2**31 // 8192 + 3
    x = torch.zeros(rows, 8192, dtype=torch.bfloat16)
    x[-5:] = gaussian(5, 8192)
    q, scale = per_token_quant(x)
    assert_same((q[-5:], scale[-5:]), oracle.per_token(x[-5:], 128))
    assert not q[:5].view(torch.uint8).any()
    del x
    restored = block_dequant(q, scale, dtype=torch.bfloat16)
    assert torch.equal(restored[-5:], block_dequant(q[-5:], scale[-5:], dtype=torch.bfloat16))
