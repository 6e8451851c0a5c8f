"""DeepSeek-V4's packed rows and MXFP4, against bytes that are packed by hand."""

import math

import pytest
import torch

import npu_ops
from npu_ops import PackedViews

from support.errors import refused
from support.oracles import deepseek_v4 as oracle
from support.oracles.writers import quantised

FORMATS = {"flashmla_v4": (584, 512), "ascend_v4": (640, 512), "mxfp4_index": (68, 128)}
E8M0 = torch.float8_e8m0fnu


def bytes_of(tensor):
    return bytes(tensor.contiguous().view(torch.uint8).flatten().tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("format", FORMATS)
def test_a_page_has_the_bytes_that_its_owner_would_write(backend, format, dtype):
    size, width = FORMATS[format]
    torch.manual_seed(size)
    groups = torch.randn(4, 1, width // 32, 32) * 10 ** (torch.rand(4, 1, width // 32, 1) * 12 - 8)
    rows = groups.flatten(2).to(dtype)
    rows[1, 0, :64] = 0
    # FlashMLA pads each page.
    cache = torch.zeros(3, 3 * size + 12, dtype=torch.uint8)[:, : 3 * size].view(3, 3, 1, size)
    npu_ops.write_packed_cache(npu_ops.packed_views(cache, format), [5, 3, -1, 4], rows)
    assert bytes_of(cache[1]) == oracle.page(format, rows[[1, 3, 0], 0].tolist())
    assert not cache[[0, 2]].any()


def test_one_row_of_each_format_spelled_out(backend):
    row = torch.zeros(1, 1, 512)
    row[0, 0, [0, 1, 64, 448]] = torch.tensor([448, -1, 3.5, 1.0])
    scales = [127, 120] + [105] * 5
    values, rope = [0x7E, 0xB8] + [0] * 62 + [0x7E] + [0] * 383, [0x80, 0x3F] + [0] * 126
    for format, expected in (
        ("flashmla_v4", values + rope + scales + [0]),
        ("ascend_v4", rope + values + scales + [0] * 57),
    ):
        cache = torch.zeros(1, 1, 1, len(expected), dtype=torch.uint8)
        npu_ops.write_packed_cache(npu_ops.packed_views(cache, format), [0], row)
        assert cache.flatten().tolist() == expected
    values, scales = npu_ops.mxfp4_quant(torch.tensor([12.0, -1, 0, 3] + [0] * 28))
    assert (bytes_of(values), bytes_of(scales)) == (b"\x97\x30" + bytes(14), b"\x80")


def test_mxfp4_rounds_ties_to_even_and_keeps_to_its_range(backend):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    near = torch.cat([ties, -ties, ties.nextafter(ties * 0), ties[:7].nextafter(ties[:7] + 1)])
    near = torch.cat([near, torch.tensor([-0.0])])
    special = torch.tensor([math.inf, -math.inf, math.nan, 3.0] * 8)
    just_over = torch.tensor([6.0]).nextafter(torch.tensor(7.0)).expand(32)
    x = torch.stack([near, near * 2.0**125, near * 2.0**-120, special, near * 0, just_over])
    values, scales = npu_ops.mxfp4_quant(x.view(3, 64))
    assert (bytes_of(values), bytes_of(scales)) == oracle.mxfp4(x.flatten().tolist())
    assert (values.shape, scales.shape, scales.dtype) == ((3, 32), (3, 2), E8M0)


@pytest.mark.parametrize("shape", [(32,), (0, 64), (2, 0, 32), (2, 3, 5, 96)])
def test_mxfp4_takes_any_leading_axes_and_strides(backend_on_best_isa, shape):
    x = torch.randn(*shape, 2).half()[..., 0]
    values, scales = npu_ops.mxfp4_quant(x)
    assert values.shape == (*shape[:-1], shape[-1] // 2)
    assert (bytes_of(values), bytes_of(scales)) == oracle.mxfp4(x.flatten().tolist())


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_parts_of_any_width_and_heads(backend, dtype, use_ue8m0):
    rows, slots = torch.randn(2, 3, 21), [3, 0]
    parts = (
        torch.zeros(2, 2, 3, 14).to(dtype),
        torch.zeros(2, 2, 3, 2),
        torch.zeros(2, 2, 3, 7).half(),
    )
    npu_ops.write_packed_cache(PackedViews(*parts), slots, rows, use_ue8m0=use_ue8m0)
    expected = *quantised(rows[..., :14], dtype, 2, use_ue8m0), rows[..., 14:].half()
    assert [bytes_of(x.flatten(0, 1)[slots]) for x in parts] == list(map(bytes_of, expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cache_of_floats_takes_rows_of_any_float_dtype(backend_on_best_isa, dtype):
    cache, rows = torch.zeros(2, 2, 1, 5, dtype=dtype), torch.randn(1, 1, 5)
    npu_ops.write_packed_cache(cache, [2], rows)
    assert torch.equal(cache[1, 0], rows[0].to(dtype))


def test_a_repeated_call_follows_its_own_cache(backend_on_best_isa):
    rows = torch.randn(1, 1, 512)
    for format in ("ascend_v4", "flashmla_v4") * 2:
        cache = torch.zeros(1, 1, 1, FORMATS[format][0], dtype=torch.uint8)
        npu_ops.write_packed_cache(npu_ops.packed_views(cache, format), torch.tensor([0]), rows)
        assert bytes_of(cache) == oracle.page(format, rows[0].tolist())


def changed(**parts):
    return lambda cache: {"cache": cache._replace(**parts)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"slots": [0, 4]}, "slots[1]: expected -1 or one of the cache's 4 slots, got 4"),
        (lambda _: {"rows": torch.ones(2, 1, 448)}, "rows: expected shape [2, 1, 512]"),
        (lambda x: {"cache": x.values}, "cache: expected floats, or PackedViews...float8_e4m3fn"),
        (lambda x: {"cache": tuple(x)}, "cache: expected a tensor or PackedViews, got tuple"),
        (lambda _: {"cache": None}, "cache: expected a tensor, got NoneType"),
        (changed(scales=None), "cache.scales: expected a tensor"),
        (changed(scales=torch.ones(2, 2, 1, 5)), "cache.scales...divides the 448 channels, got 5"),
        (changed(scales=torch.ones(2, 3, 1, 7)), "cache.scales: expected shape [2, 2, 1]"),
        (changed(scales=torch.ones(2, 2, 1, 7).byte()), "cache.scales: expected dtype"),
        (changed(values=torch.ones(2, 2, 1, 448)), "cache.values: expected dtype torch.int8"),
        (changed(values=torch.ones(2, 2, 1, 224).byte()), "cache.scales...MXFP4's 448...got 7"),
        (changed(rope=torch.ones(2, 1, 1, 64)), "cache.rope: expected shape [2, 2, 1, 64]"),
        (changed(rope=torch.ones(64).expand(2, 2, 1, 64)), "cache.rope...do not overlap"),
        (
            lambda x: {"cache": x._replace(scales=x.values[..., :7].view(E8M0))},
            "cache.scales: expected memory of its own",
        ),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(backend_on_best_isa, change, message):
    memory = torch.zeros(2, 2, 1, 640, dtype=torch.uint8)
    cache = npu_ops.packed_views(memory, "ascend_v4")
    given = {"cache": cache, "slots": [0, 1], "rows": torch.ones(2, 1, 512)}
    with refused(message):
        npu_ops.write_packed_cache(**given | change(cache))
    assert not memory.any()


def test_mxfp4_refuses_a_partial_group():
    with refused("x: expected a multiple of 32 channels...got 48"):
        npu_ops.mxfp4_quant(torch.ones(2, 48))
