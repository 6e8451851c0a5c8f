"""The Hopper kernels for DeepSeek-V4, which no interpreter runs."""

from functools import partial
from unittest import mock

import pytest
import torch

import npu_ops
from npu_ops import PackedViews, testing
from npu_ops.backends.triton import runtime
from npu_ops.compat import flash_mla
from npu_ops.ops.kv_cache.write_packed import empty_packed_cache

from support.inputs.device_v4 import REFERENCE, attention_inputs, on_device
from support.triton_fixture import HAS_GPU

pytestmark = pytest.mark.skipif(
    not (HAS_GPU and runtime.has_gluon(runtime.gpu_of(torch.device("cuda")))),
    reason="needs an H100 or H200",
)
FORMATS = ["flashmla_v4", "ascend_v4", None]


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # other test processes may share the GPU


def run_on(kernel, op, given):
    """Return the result of a call whose signature is new, and check which kind of kernel ran."""
    from triton import JITFunction

    real, modules = JITFunction.run, []

    def run(self, *arguments, **options):
        modules.append(self.module)
        return real(self, *arguments, **options)

    with mock.patch.object(JITFunction, "run", run):
        result = op(**given)
    assert modules
    assert any("hopper" in x for x in modules) == (kernel == "hopper"), modules
    return result


def assert_attends_as_reference(given, kernel="hopper"):
    out, lse = run_on(kernel, npu_ops.compressed_attention, given)
    expected = npu_ops.compressed_attention(**given, **REFERENCE)
    torch.testing.assert_close(out, expected[0], rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(lse, expected[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "heads"), [(1, 128), (24, 128), (40, 24)], ids=["split", "last wave split", "whole"]
)
def test_selected_rows_with_gaps(format, tokens, heads):
    given = attention_inputs(format, [4099, 0, 45], tokens, heads, 4, 333)
    given["indices"][0, 0, 0, 64:200] = -1
    assert_attends_as_reference(given)


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("window_size", [1, 128, 700])
def test_every_entry_or_the_window_alone(format, window_size):
    given = attention_inputs(format, [5000, 3, 130], 3, 64, 16, None) | {"window_size": window_size}
    assert_attends_as_reference(given)
    for name in ("compressed", "block_table", "compress_ratio", "sinks"):
        del given[name]
    assert_attends_as_reference(given)


@pytest.mark.parametrize("format", FORMATS[::2])
def test_a_program_takes_many_jobs_of_no_tile_and_of_several(format):
    given = attention_inputs(format, [700, 0, 64, 2000], 700, 128, 4, 150)
    given["indices"][:, ::3, :, 20:] = -1
    assert_attends_as_reference(given)
    first = npu_ops.compressed_attention(**given)[0]
    assert all(torch.equal(npu_ops.compressed_attention(**given)[0], first) for _ in range(20))


def test_flashmlas_prefill_on_rows_with_no_rope_of_their_own():
    with torch.device("cuda"):
        query, rows = torch.randn(300, 64, 512).bfloat16(), torch.randn(900, 1, 512).bfloat16()
        given = {"q": query, "kv": rows, "indices": torch.randint(-1, 950, (300, 1, 200)).int()}
        given |= {"attn_sink": torch.randn(64), "topk_length": torch.arange(300).int()}
    attend = partial(flash_mla.flash_mla_sparse_fwd, sm_scale=0.04)
    actual = [x.cpu() for x in run_on("hopper", attend, given)]
    expected = attend(**{name: x.cpu() for name, x in given.items()})
    torch.testing.assert_close(actual, list(expected), rtol=1e-2, atol=2e-2)


def test_unpaged_float16_rows_and_a_strided_query():
    with torch.device("cuda"):
        window, entries = torch.randn(2, 2, 400, 1, 520).half()[..., :512]
        given = {"query": torch.randn(2, 64, 5, 512).half().transpose(1, 2), "scale": 0.04}
        given |= {"window": window, "compressed": entries[:, :100], "compress_ratio": 4}
    assert_attends_as_reference(given | {"key_lens": [400, 77], "return_lse": True})


def test_waves_of_queries(monkeypatch):
    from npu_ops.backends.triton.attention import listing

    monkeypatch.setattr(listing, "_WAVE_BYTES", 140 * 8 * 192)
    assert_attends_as_reference(attention_inputs("flashmla_v4", [900], 430, 64, 4, 64))


def test_every_code_and_scale_is_dequantised_exactly():
    """Each token attends to its own row alone. A row's sizes are its scale's and no other."""
    codes = torch.arange(448).remainder(254).repeat(257, 1)
    codes += codes >= 0x7F  # not NaN
    codes[247:255] &= 0x87  # so that nothing overflows
    codes[256, 5] = 0xFF
    exponents = (torch.arange(257)[:, None] % 256 - torch.arange(7)).clamp(min=0)
    cache = empty_packed_cache("flashmla_v4", 1, 258)
    cache.values.view(torch.uint8)[0, :257, 0] = codes
    cache.scales.view(torch.uint8)[0, :257, 0] = exponents
    cache.rope.normal_()
    given = {"query": torch.zeros(1, 258, 1, 512).bfloat16(), "window": cache, "window_size": 1}
    out = run_on("hopper", npu_ops.compressed_attention, on_device(given | {"scale": 1.0}))
    rows = cache.values.double() * cache.scales.double().repeat_interleave(64, 3)
    rows = torch.cat([rows.bfloat16(), cache.rope], 3)
    rows[:, 255:257] = torch.nan
    torch.testing.assert_close(out.cpu(), rows, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", FORMATS[::2])
def test_bad_pages_are_not_read(format):
    given = attention_inputs(format, [640], 1, 64, 4, None)
    kept = torch.arange(160, device="cuda").view(1, 1, 1, -1)
    clean = given | {"indices": kept[..., 8:], "window_size": 64}
    expected = npu_ops.compressed_attention(**clean, **REFERENCE)
    given["window_table"][0, 8], given["block_table"][0, 0], given["block_table"][0, 1] = (
        -1,
        2**30,
        -9,
    )
    actual = run_on("hopper", npu_ops.compressed_attention, given)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("gibibytes", "kernel"), [(9, "hopper"), (33, "portable")])
def test_pages_gigabytes_apart(gibibytes, kernel):
    given = attention_inputs(None, [127], 2, 64, 4, 9)
    near = given["window"]
    room = near.new_empty((gibibytes << 29) + near[0].numel())
    far = room.as_strided(near.shape, (gibibytes << 29, *near.stride()[1:])).copy_(near)
    assert_attends_as_reference(given | {"window": far}, kernel)


def test_parts_that_do_not_lie_alike_run_on_the_portable_kernel():
    given = attention_inputs("flashmla_v4", [4099, 45], 70, 64, 4, 333)
    values, scales, rope = given["window"]
    given["window"] = PackedViews(values, scales, rope.contiguous())
    assert_attends_as_reference(given, "portable")


@pytest.mark.parametrize(
    ("page_size", "kernel"), [(64, "hopper"), (None, "hopper"), (16, "portable")]
)
@pytest.mark.parametrize(("heads", "tokens"), [(64, 1), (64, 3), (24, 5)])
def test_mxfp4_scores(heads, tokens, page_size, kernel):
    shape = {"heads": heads, "page_size": page_size, "layout": "TND", "device": "cuda"}
    given = testing.indexer_inputs([20001, 0, 300], tokens, dtype=torch.uint8, **shape)
    given["key_scale"].view(torch.uint8).random_(120, 130)
    score = partial(npu_ops.lightning_indexer_scores, **given)
    testing.assert_scores_close(run_on(kernel, score, {}), score(**REFERENCE))


@pytest.mark.parametrize(("heads", "tokens"), [(64, 1), (64, 3), (24, 5)])
@pytest.mark.parametrize("spread", [3, 40])
def test_mxfp4_scores_with_fast_rounding(heads, tokens, spread):
    """A row's scales may lie further apart than fp8 reaches."""
    shape = {"heads": heads, "page_size": 64, "layout": "TND", "device": "cuda"}
    given = testing.indexer_inputs([500 * spread + 1, 0, 300], tokens, dtype=torch.uint8, **shape)
    for name in ("query_scale", "key_scale"):
        scales = given[name].view(torch.uint8).random_(127 - spread, 128)
        scales[..., 2] = 125
    score = partial(npu_ops.lightning_indexer_scores, **given, rounding="fast")
    testing.assert_scores_close(run_on("hopper", score, {}), score(**REFERENCE), rtol=1e-3)


def test_every_mxfp4_code_is_exact_in_fp8_beside_a_larger_group_of_zeros():
    given = testing.indexer_inputs([16 * 27 + 1], heads=1, dtype=torch.uint8, page_size=None)
    keys = torch.arange(16 * 27 + 1)
    given["key"].zero_()[0, :, 0, 21] = keys % 16 * 16
    given["key_scale"].view(torch.uint8).fill_(130)[0, :, 0, 1] = 130 - keys // 16
    given["key_scale"].view(torch.uint8)[0, -1, 0, 3] = 0xFF
    given["query"].fill_(0xB0)
    for query in (given["query"], given["query"] & 0x7F):
        own = on_device(given | {"query": query, "rounding": "fast"})
        expected = npu_ops.lightning_indexer_scores(**own, **REFERENCE)
        assert expected.count_nonzero() == 7 * 27 + 1
        actual = npu_ops.lightning_indexer_scores(**own)
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
