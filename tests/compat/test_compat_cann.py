"""The limits that depend on CANN's version: the stand-in refuses, and our back end never asks."""

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, ParametersInvalid, compat, testing
from npu_ops.backends.torch_npu import vendor
from npu_ops.compat.torch_npu import _chip

from support.playing import playing

VERSIONS = ("9.0", "9.1", "9.2")
X, FP8 = torch.ones(4, 128).half(), torch.float8_e4m3fn
PAGED = {"block_table": torch.tensor([[1, 0]]).int()}
LENGTH = torch.tensor([20]).int()


def cache(width, dtype, gap=None):
    """Two pages of 16 rows, with a gap after each row or each page."""
    whole = torch.ones(2, 16 + (gap == "pages"), 1, width + 4 * (gap == "rows"), dtype=dtype)
    return whole[:, :16, :, :width]


def index(dtype=torch.int8, heads=64, gap=None, scale_gap=None, paged=True):
    def call(module):
        query = torch.ones(1 if paged else 2, 1, heads, 128, dtype=dtype)
        given = query, cache(128, dtype, gap), query[..., 0].half()
        options = (
            PAGED | {"layout_key": "PA_BSND", "actual_seq_lengths_key": LENGTH} if paged else {}
        )
        if dtype != torch.int8:
            return module.npu_lightning_indexer(*given, **options)
        scales = given[2], cache(1, torch.half, scale_gap)[..., 0]
        return module.npu_quant_lightning_indexer(*given, *scales, 0, 0, **options)

    return call


def attend(dtype=torch.half, heads=4, gap=None, entries=1, **more):
    def call(module):
        query, indices = torch.ones(1, 1, heads, 576).half(), torch.zeros(1, 1, 1, entries).int()
        options = PAGED | {"layout_kv": "PA_BSND", "actual_seq_lengths_kv": LENGTH}
        options |= {"attention_mode": 2} | more
        if dtype.itemsize == 1:
            rows = cache(656, dtype, gap)
            given = query, rows, rows, indices, 1.0, 2, 2
            return module.npu_kv_quant_sparse_flash_attention(*given, **options)
        key = cache(512, dtype, gap)
        options |= {"query_rope": query[..., 512:], "key_rope": cache(64, dtype)}
        return module.npu_sparse_flash_attention(
            query[..., :512], key, key, indices, 1.0, **options
        )

    return call


def blocks(x=X, **options):
    return lambda module: module.npu_dynamic_block_quant(x, **options)


def rows(groups=None, **options):
    x = torch.ones(groups or 1, 8).half()
    if groups:
        options |= {"smooth_scales": x, "group_index": torch.arange(1, groups + 1).int()}
    return lambda module: module.npu_dynamic_quant(x, **options)


def scatter(dtype):
    target = torch.ones(2, 2).to(dtype)
    return lambda x: x.npu_scatter_nd_update_(target, torch.tensor([[1]]), target[:1].clone())


HIFLOAT8 = {"dtype": torch.uint8, "key_dtype": 290, "value_dtype": 290}
EVERY = " ".join(VERSIONS)


@pytest.mark.parametrize(
    ("chip", "call", "refused_by", "message"),
    [
        ("A5", blocks(), "9.0 9.1", "dst_type: .*got int8"),
        ("A5", blocks(X.float(), dst_type=FP8), "9.0 9.1", "x: .*got float32"),
        ("A5", blocks(dst_type=FP8, row_block_size=64), "9.0 9.1", "row_block_size: .*got 64"),
        ("A2", blocks(), "", ""),
        ("A5", rows(dst_type=290, dst_type_max=16), "9.0", "dst_type_max: expected 0, got 16"),
        ("A2", rows(1024), "", ""),
        ("A2", rows(1025), EVERY, "group_index's length: expected 1 to 1024, got 1025"),
        ("A2", index(heads=32), "9.0", "heads: expected 64, got 32"),
        ("A2", index(torch.half, heads=32), "", ""),
        ("A3", index(gap="rows"), EVERY, r"key: expected contiguous pages, got .*strides \[2112"),
        ("A5", index(scale_gap="rows"), EVERY, "key_dequant_scale: expected contiguous pages"),
        ("A2", index(gap="pages", scale_gap="pages"), "", ""),
        ("A2", index(gap="pages", paged=False), EVERY, "key: expected a contiguous tensor"),
        ("A2", index(torch.half, gap="rows"), "", ""),
        ("A5", index(torch.half, gap="rows"), EVERY, "key: expected contiguous pages"),
        ("A2", attend(gap="rows"), "", ""),
        ("A5", attend(gap="rows"), EVERY, "key: expected contiguous pages"),
        ("A5", attend(gap="pages"), "", ""),
        ("A5", attend(torch.int8, gap="rows"), EVERY, "key: expected contiguous pages"),
        ("A5", attend(heads=3), "", ""),
        ("A5", attend(torch.int8, heads=3), EVERY, "heads: expected 1, 2, .*48, .*got 3"),
        ("A5", attend(torch.int8, heads=48), "", ""),
        ("A5", attend(**HIFLOAT8), EVERY, "with hifloat8: expected 2048, got 1"),
        ("A5", attend(sinks=torch.ones(4).half()), EVERY, "sinks: expected float32"),
        ("A2", attend(entries=0), EVERY, "sparse_indices: expected a tensor that is not empty"),
        ("A2", scatter(torch.int32), "", ""),
        ("A3", scatter(torch.int16), "", ""),
        ("A5", scatter(torch.uint8), "9.0", "input: .*got uint8"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no hifloat8 kernel")
def test_a_limit_applies_only_with_its_version(chip, call, refused_by, message):
    for cann in (None, *VERSIONS):
        with playing(chip, cann) as module:
            if cann in refused_by.split():
                with pytest.raises(ParametersInvalid, match=message):
                    call(module)
            else:
                call(module)


@pytest.mark.filterwarnings("ignore:.*no hifloat8 kernel")
def test_cann_9_0_drops_a_blocks_dst_type_max_so_our_back_end_declines():
    options = {"dst_type": 290, "round_mode": "round", "dst_type_max": 15}
    with playing("A5", "9.0") as module:
        assert module.npu_dynamic_block_quant(X, **options)[1].unique().tolist() == [2**-15]
        with pytest.raises(BackendUnavailable, match=r"dst_type_max: .*on A5 with CANN 9\.0"):
            npu_ops.npu_dynamic_block_quant(X, **options, backend="torch_npu")


@pytest.mark.parametrize(
    ("reported", "limits"),
    {
        "9.1.0": "9.1",
        "9.2.0-beta.1": "9.2",
        "9.10.0": "9.2",
        "10.0.0": "9.2",
        "8.3.RC1": "9.0",
        "": "9.0",
    }.items(),
)
@pytest.mark.parametrize("torch_npu", ["A5"], indirect=True)
def test_the_back_end_takes_the_limits_of_the_installed_cann(
    torch_npu, monkeypatch, reported, limits
):
    monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda: reported)
    assert vendor.chip().cann == limits


def test_get_cann_version():
    version = compat.torch_npu.npu.utils.get_cann_version
    with playing("A2", "9.1"):
        assert (version(), version("OPP"), version("DRIVER")) == ("9.1.0", "9.1.0", "")
    assert version() == "9.2.0"


@pytest.mark.parametrize(("cann", "copied"), [("9.0", True), ("9.1", False)])
def test_spaced_pages_are_copied_only_where_cann_cannot_read_them(monkeypatch, cann, copied):
    given, keys, real = testing.indexer_inputs([300]), [], vendor.call
    expected = npu_ops.lightning_indexer(**given, top_k=9)
    given["key"] = torch.cat([given["key"]] * 2, 1)[:, :128]
    monkeypatch.setattr(vendor, "call", lambda *a, **k: keys.append(a[2]) or real(*a, **k))
    with playing("A2", cann):
        assert torch.equal(
            npu_ops.lightning_indexer(**given, top_k=9, backend="torch_npu"), expected
        )
    assert [key.data_ptr() != given["key"].data_ptr() for key in keys] == [copied]


@pytest.mark.parametrize("forced", ["torch_npu", " PyPTO"])
def test_the_stand_in_never_calls_an_ascend_back_end(monkeypatch, forced):
    monkeypatch.setenv("NPU_OPS_BACKEND", forced)
    assert _chip.backend() == "reference"
