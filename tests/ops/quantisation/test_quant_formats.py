"""The conversions themselves, over every 16-bit input and every code."""

import numpy as np
import pytest
import torch

from npu_ops import block_dequant, npu_dynamic_block_quant, per_token_quant

from support.inputs.quantisation import CODES, HIFLOAT8, INPUTS, assert_same, every_value
from support.oracles import quantisation as oracle


def convert(values, **options):
    """A large first value and a ceiling of 1 make the scale 1, so the op is the bare conversion."""
    x = torch.cat([values.new_tensor([65000.0]), values])[None]
    codes, scale = npu_dynamic_block_quant(x, min_scale=1, col_block_size=x.numel(), **options)
    assert scale.item() == 1
    return codes.view(torch.uint8)[0, 1:].numpy()


def near_every_tie(name):
    table = np.unique(oracle.values(name))
    table = torch.from_numpy(table[np.isfinite(table)]).float()
    ties = (table[:-1] + table[1:]) / 2
    return torch.cat([ties, *(ties.nextafter(torch.tensor(way)) for way in (-np.inf, np.inf))])


def inputs(dtype, name):
    return near_every_tie(name) if dtype == torch.float32 else every_value(dtype)


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("dtype", INPUTS, ids=str)
def test_every_input_and_tie(backend, name, dtype):
    values = inputs(dtype, name)
    expected = oracle.encode(values.float().numpy(), name)
    np.testing.assert_array_equal(convert(values, dst_type=CODES[name]), expected)

    # Values that all fit take another path, which needs no saturation.
    fitting = values[values.float().abs() <= oracle.LARGEST[name]]
    x = torch.cat([fitting, fitting.new_tensor([oracle.LARGEST[name]])])[None]
    actual = npu_dynamic_block_quant(x, dst_type=CODES[name], col_block_size=x.numel())
    assert_same(actual, (oracle.encode(x.float().numpy(), name), np.ones((1, 1), np.float32)))


@pytest.mark.parametrize("dtype", INPUTS[:2], ids=str)
@pytest.mark.parametrize("options", [(False, False), (True, False), (False, True)])
def test_per_token_on_every_input(backend, dtype, options):
    ordered = every_value(dtype)
    x = torch.cat([ordered, ordered.view(128, -1).T.flatten()]).view(-1, 64)
    actual = per_token_quant(x, fine_grained_range=options[0], use_ue8m0=options[1])
    assert_same(actual, oracle.per_token(x, 128, *options))


@pytest.mark.parametrize("name", CODES)
def test_quotients_within_two_last_places_of_a_tie(backend, name):
    # The kernels reach the quotient through a reciprocal; it must still be a true division's.
    torch.manual_seed(0)
    peaks = (1 + torch.rand(600, 1)) * 2.0 ** torch.randint(-140, 127, (600, 1))
    table = np.unique(oracle.values(name)[:128])
    table = torch.from_numpy(table[np.isfinite(table)])
    ties = ((table[:-1] + table[1:]) / 2 / table[-1] * peaks).float().view(torch.int32)
    near = [(ties + places).clamp(min=0).view(torch.float32) for places in range(-2, 3)]
    x = torch.cat([*near, peaks], 1)
    actual = npu_dynamic_block_quant(x, dst_type=CODES[name], col_block_size=1024)
    assert_same(actual, oracle.block_quant(x, 1, 1024, name))
    assert_same(per_token_quant(x, 1024), oracle.per_token(x, 1024))


def test_e4m3_ties_and_signed_zero(backend):
    values = torch.tensor([17, 19, 2**-10, 3 * 2**-10, -(2**-11), 465, -torch.inf, -torch.nan])
    codes = convert(values, dst_type=torch.float8_e4m3fn)
    assert codes.tolist() == [0x58, 0x5A, 0x00, 0x02, 0x80, 0x7E, 0xFE, 0x7F]


@pytest.mark.parametrize("dtype", INPUTS, ids=str)
def test_hifloat8_rounding(dtype):
    values = inputs(dtype, "hifloat8")
    expected = oracle.encode(values.float().numpy(), "hifloat8")
    np.testing.assert_array_equal(convert(values, **HIFLOAT8), expected)


def test_hifloat8_against_the_vendors_conversion():
    vendor = pytest.importorskip("en_dtypes").hifloat8
    codes = torch.arange(256).to(torch.uint8)[None]
    decoded = block_dequant(codes, torch.ones(1, 2), backend="reference")
    np.testing.assert_array_equal(decoded, codes.numpy().view(vendor).astype(np.float32))
    for dtype in INPUTS:
        values = inputs(dtype, "hifloat8")
        saturated = values.float().clamp(-32768, 32768).numpy()
        with np.errstate(invalid="ignore"):
            expected = saturated.astype(vendor).view(np.uint8)
        np.testing.assert_array_equal(convert(values, **HIFLOAT8), expected)


@pytest.mark.parametrize("name", [*CODES, "hifloat8"])
@pytest.mark.parametrize("dtype", INPUTS, ids=str)
def test_dequant_of_every_code_at_many_scales(backend, name, dtype):
    scales = torch.cat([every_value(torch.bfloat16)[::37].float(), torch.rand(500) * 9])[:, None]
    codes = torch.arange(256).to(torch.uint8).view(CODES.get(name, torch.uint8))
    forced = "reference" if name == "hifloat8" else None
    rows = codes.expand(len(scales), 256)
    actual = block_dequant(rows, scales, col_block_size=256, dtype=dtype, backend=forced)
    expected = (torch.from_numpy(oracle.values(name)).float() * scales).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())
