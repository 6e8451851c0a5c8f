"""npu_dynamic_block_quant, npu_dynamic_quant, fa_block_quant_preprocess and block_dequant."""

import random as random_module

import numpy as np
import pytest
import torch

from npu_ops import (
    BackendUnavailable,
    block_dequant,
    fa_block_quant_preprocess,
    npu_dynamic_block_quant,
    npu_dynamic_quant,
)
from npu_ops.bench.timing import peak_bytes

from support.inputs.indexer import scattered
from support.inputs.quantisation import CODES, HIFLOAT8, INPUTS, assert_same, awkward, gaussian
from support.oracles import quantisation as oracle


@pytest.mark.parametrize("seed", range(80))
def test_random_blocks_shapes_and_strides(backend, seed):
    random = random_module.Random(seed)
    torch.set_num_threads(random.randint(1, 3))
    name, dtype = random.choice(list(CODES)), random.choice(INPUTS)
    shape = (*random.choice([(), (1,), (3,)]), random.randint(1, 40), random.randint(1, 300))
    rows, columns = random.choice([1, 1, 2, 7, 128]), random.choice([5, 32, 64, 128, 192, 2**40])
    min_scale = random.choice([0, 0, 0.3, 1000])
    x = awkward(shape, dtype, random)
    blocks = {"row_block_size": rows, "col_block_size": columns}
    given = scattered(x, random) if seed % 2 else x
    y, scale = npu_dynamic_block_quant(given, dst_type=CODES[name], min_scale=min_scale, **blocks)
    assert y.dtype == CODES[name]
    assert y.is_contiguous()
    assert_same((y, scale), oracle.block_quant(x, rows, columns, name, min_scale))

    i, j = torch.arange(shape[-2])[:, None] // rows, torch.arange(shape[-1]) // columns
    expected = (y.float() * scale[..., i, j]).to(dtype)
    actual = block_dequant(scattered(y, random), scattered(scale, random), dtype=dtype, **blocks)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((300, 1100), 128, 128),
        ((520, 2400), 512, 256),
        ((3, 20000), 1, 192),
        ((2, 9, 7), 1, 1),
        ((1, 2_500_000), 1, 1_100_000),  # from here on, a block spans several tiles
        ((1300, 1200), 1100, 1000),
        ((2, 9500, 130), 9000, 2),
    ],
)
@pytest.mark.full
@pytest.mark.too_large_to_interpret
def test_large_shapes_on_several_threads(backend, shape, rows, columns):
    torch.set_num_threads(3)
    x = gaussian(*shape)
    x.view(-1)[-3] = torch.nan
    blocks = {"row_block_size": rows, "col_block_size": columns}
    y, scale = npu_dynamic_block_quant(x, dst_type=torch.float8_e4m3fn, **blocks)
    assert_same((y, scale), oracle.block_quant(x, rows, columns, "e4m3"))
    transposed = npu_dynamic_block_quant(x.mT.contiguous().mT, dst_type=y.dtype, **blocks)
    assert_same(transposed, (y.view(torch.uint8).numpy(), scale.numpy()))
    restored = block_dequant(y.mT.contiguous().mT, scale, **blocks)
    torch.testing.assert_close(restored, x.float(), rtol=1 / 16, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("numbers", "name"), [((1, 258), "int8"), ((24, 292), "e4m3"), ((23, np.int64(291)), "e5m2")]
)
def test_the_vendors_numbers_name_the_dtypes(backend, numbers, name):
    x = gaussian(3, 128)
    for number in numbers:
        y, scale = npu_dynamic_block_quant(x, dst_type=number, round_mode="RINT")
        assert y.dtype == CODES[name]
        assert_same((y, scale), oracle.block_quant(x, 1, 128, name))


@pytest.mark.parametrize("largest", [0, 15, 56, 224, 32768])
def test_hifloat8_with_each_range(largest):
    x = awkward((9, 200), torch.bfloat16, random_module.Random(largest))
    x[0, 0] = torch.inf
    y, scale = npu_dynamic_block_quant(x, **HIFLOAT8, dst_type_max=largest)
    assert y.dtype == torch.uint8
    assert_same((y, scale), oracle.block_quant(x, 1, 128, "hifloat8", largest=largest))
    y, scale = npu_dynamic_quant(x, dst_type=290, dst_type_max=largest, backend="reference")
    assert_same((y, scale[:, None]), oracle.block_quant(x, 1, 200, "hifloat8", largest=largest))


def test_hifloat8_is_refused_by_a_forced_cpu_back_end():
    with pytest.raises(BackendUnavailable, match="no hifloat8 kernel"):
        npu_dynamic_block_quant(gaussian(1, 8), **HIFLOAT8 | {"backend": "cpu"})


@pytest.mark.parametrize("name", CODES)
def test_a_zero_block_and_a_ragged_tail(backend, name):
    x = torch.stack([torch.zeros(130), torch.ones(130)])
    y, scale = npu_dynamic_block_quant(x, dst_type=CODES[name])
    assert y[0].view(torch.uint8).tolist() == [0] * 130
    assert y[1].float().tolist() == [oracle.LARGEST[name]] * 130
    assert scale.tolist() == [[0, 0], [np.float32(1) / np.float32(oracle.LARGEST[name])] * 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("int8", [0, 127, 129, 127]), ("e4m3", [127, 126, 254, 126]), ("e5m2", [127, 123, 251, 123])],
)
def test_nan_and_infinity_are_left_out_of_amax(backend, name, expected):
    clean = gaussian(1, 256)
    clean[0, :4] = 8
    x = clean.clone()
    x[0, :3] = torch.tensor([-torch.nan, torch.inf, -torch.inf])
    (y, scale), (clean_y, clean_scale) = (
        npu_dynamic_block_quant(each, dst_type=CODES[name]) for each in (x, clean)
    )
    assert y.view(torch.uint8)[0].tolist() == expected + clean_y.view(torch.uint8)[0, 4:].tolist()
    assert torch.equal(scale, clean_scale)


def test_min_scale_is_a_ceiling(backend):
    y, scale = npu_dynamic_block_quant(torch.tensor([[254.0, -100], [12.7, 0]]), min_scale=2)
    assert y.tolist() == [[127, -127], [127, 0]]
    assert scale.flatten().tolist() == pytest.approx([0.5, 0.1])


@pytest.mark.parametrize("seed", range(60))
def test_dynamic_quant_with_any_rank_smoothing_and_groups(backend, seed):
    random = random_module.Random(seed)
    name, width = random.choice(list(CODES)), random.choice([1, 64, 100, 9000])
    leading = random.choice([(1,), (13,), (3, 4), (2, 1, 3), (2, 2, 1, 3)])
    x = awkward((*leading, width), random.choice(INPUTS), random)
    rows, options = x.numel() // width, {}
    smoothed = x.float().view(rows, width)
    if seed % 3:
        ends = (
            [*sorted(random.randint(0, rows) for _ in range(3)), rows] if seed % 3 == 2 else [rows]
        )
        smooth = torch.randn(len(ends), width).to(random.choice(INPUTS))
        smoothed = smoothed * smooth.float().repeat_interleave(torch.tensor([0, *ends]).diff(), 0)
        options["smooth_scales"] = scattered(smooth if len(ends) > 1 else smooth[0], random)
        options["group_index"] = ends if len(ends) > 1 else None
    given = scattered(x, random) if seed % 2 else x

    for mode, block_rows, shape in (("pertoken", 1, leading), ("PerTensor", rows, (1,))):
        actual = npu_dynamic_quant(given, dst_type=CODES[name], quant_mode=mode, **options)
        codes, scales = oracle.block_quant(smoothed, block_rows, width, name)
        assert_same(actual, (codes.reshape(x.shape), scales.reshape(shape)))


def test_dynamic_quant_defaults_to_int8_per_token(backend):
    y, scale = npu_dynamic_quant(torch.tensor([[127.0, 0.5, 1.5, -2.5], [0, 0, 0, -254]]))
    assert (y.dtype, y.tolist(), scale.tolist()) == (
        torch.int8,
        [[127, 0, 2, -2], [0, 0, 0, -127]],
        [1, 2],
    )


def test_per_tensor_over_many_tasks(backend):
    torch.set_num_threads(3)
    x = gaussian(3, 200, 1000)
    codes, scales = oracle.block_quant(x.view(600, 1000), 600, 1000, "int8")
    assert_same(npu_dynamic_quant(x, quant_mode="pertensor"), (codes.reshape(x.shape), scales[0]))


@pytest.mark.parametrize("layout", ["BNSD", "bsnd"])
@pytest.mark.parametrize(("tokens", "width"), [(128, 128), (256, 64), (512, 200)])
@pytest.mark.parametrize("name", ["e4m3", "int8"])
def test_fa_preprocess(backend, layout, tokens, width, name):
    x = gaussian(2, 3, 530, width)
    given = x if layout == "BNSD" else x.transpose(1, 2).contiguous()
    expected = oracle.block_quant(x, tokens, 128, name)
    y, scale = fa_block_quant_preprocess(given, tokens, CODES[name], layout=layout)
    assert y.is_contiguous()
    assert_same((y, scale), expected)

    out = tuple(
        scattered(torch.zeros_like(each), random_module.Random(tokens)) for each in (y, scale)
    )
    returned = fa_block_quant_preprocess(given, tokens, CODES[name], layout=layout, out=out)
    assert all(a is b for a, b in zip(returned, out, strict=True))
    assert_same(out, expected)
    assert (block_dequant(y, scale, row_block_size=tokens) - x).abs().max() < 0.3


def test_fa_preprocess_warns_of_other_keywords_every_time(backend):
    x = gaussian(1, 1, 4, 8)
    for _ in range(2):
        with pytest.warns(UserWarning, match="ignores col_block_size, tag") as caught:
            actual = fa_block_quant_preprocess(x, col_block_size=4, tag="q")
        assert caught[0].filename == __file__
        assert_same(actual, oracle.block_quant(x, 128, 128, "e4m3"))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: fa_block_quant_preprocess(x, layout="BSND"),
        lambda x: npu_dynamic_block_quant(x[0].transpose(0, 2), row_block_size=128),
        lambda x: npu_dynamic_quant(x.transpose(1, 2), smooth_scales=x[0, 0, 0]),
        lambda x: npu_dynamic_quant(x, quant_mode="pertensor"),
    ],
)
def test_no_temporary_the_size_of_the_input(isa, op):
    torch.set_num_threads(2)
    x = torch.ones(1, 4096, 24, 128, dtype=torch.bfloat16)
    op(x[:, :8])
    assert peak_bytes(lambda: op(x)) < 1.5 * x.numel()  # the codes are 1, and a copy would add 2


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 200), (2, 0, 0)])
def test_empty_tensors(backend, shape):
    x = torch.ones(shape)
    y, scale = npu_dynamic_block_quant(x)
    assert_same((y, scale), oracle.block_quant(x, 1, 128, "int8"))
    assert block_dequant(y, scale).shape == shape
    y, scale = npu_dynamic_quant(x)
    assert y.shape == shape
    assert torch.equal(scale, torch.zeros(shape[:-1]))
    assert npu_dynamic_quant(x, quant_mode="pertensor")[1].tolist() == [0]
    x = x.view(*[1] * (4 - x.ndim), *shape)
    assert_same(fa_block_quant_preprocess(x), oracle.block_quant(x, 128, 128, "e4m3"))
