"""Sparse attention and the cache writer on the torch_npu back end, and the stand-in under it."""

import random

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, ParametersInvalid
from npu_ops.backends.ascend.chips import CANN_VERSIONS
from npu_ops.backends.torch_npu import vendor
from npu_ops.backends.torch_npu.attention import sparse as attention

from support.inputs.attention import (
    FP8,
    assert_attends_as_oracle,
    mla_request,
    oracle,
    packed,
    stored,
)
from support.inputs.indexer import LAYOUTS, scattered
from support.playing import playing

on = lambda *chips: pytest.mark.parametrize("torch_npu", chips, indirect=True)  # noqa: E731


def without_repeats(request):
    """A2 and A3 read no more entries than a row has visible keys."""
    again = (request.indices[..., :, None] == request.indices[..., None, :]).tril(-1).any(-1)
    request.indices[again] = -1
    return request


@pytest.mark.parametrize("seed", range(200))
def test_random_calls_match_the_oracle(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype = pick.choice([torch.bfloat16, torch.half])
    kind = pick.choice(
        ["two", "two", "one", "halves", "ascend_mla", "ascend_mla", "flashmla", "codes"]
    )
    code = None if kind in ("two", "one", "halves") else pick.choice([torch.int8, FP8])
    page_size = pick.choice([16, 16, 5] if "mla" in kind else [None, 32, 5])
    shape = {"heads": pick.choice([2, 3]), "dtype": dtype, "cache_dtype": code}
    requests = [
        without_repeats(mla_request(pick.choice([0, 3, 40]), pick.choice([0, 1, 3]), **shape))
        for _ in range(pick.randint(1, 3))
    ]
    index_dtype = pick.choice([torch.int32, torch.long])
    given = stored(requests, pick.choice(LAYOUTS), page_size, pick.randint(0, 2), index_dtype)
    if "mla" in kind:
        given = packed(given, kind)
    elif kind in ("one", "halves"):
        rows = torch.cat([given["key"], given["key_rope"]], -1)
        given |= {"key": rows[..., :512], "value": rows[..., :512], "key_rope": rows[..., 512:]}
        if kind == "one":
            query = torch.cat([given["query"], given["query_rope"]], -1)
            given |= {"query": query, "key": rows, "query_rope": None, "key_rope": None}
    elif pick.random() < 0.5:
        given |= {x: scattered(given[x], pick) for x in ("key", "key_rope", "query")}
        given["value"] = given["key"]
    sinks = torch.randn(shape["heads"]) if pick.random() < 0.3 else None
    options = {"sinks": sinks, "return_lse": pick.random() < 0.4}
    options |= {"causal": pick.random() < 0.7, "backend": "torch_npu"}
    with playing(pick.choice(["A2", "A3", "A5"]), pick.choice(CANN_VERSIONS)):
        assert_attends_as_oracle(requests, given, 0.04, **options)


@on("A2")
def test_rows_are_gathered_a_few_at_a_time(torch_npu, monkeypatch):
    monkeypatch.setattr(attention, "_GATHERED_AT_ONCE", 24)
    torch.manual_seed(0)
    requests = [mla_request(40, queries, cache_dtype=torch.int8) for queries in (3, 2)]
    for with_lse in (False, True):
        given = stored(requests, "TND", 16)
        assert_attends_as_oracle(requests, given, 0.04, return_lse=with_lse, backend="torch_npu")


@on("A5")
@pytest.mark.parametrize("lacking", ["torch_npu", "CANN", None])
def test_sinks_go_to_the_vendor_only_if_it_has_them(torch_npu, monkeypatch, lacking):
    def recorded(*arguments, **options):
        with_sinks.append("sinks" in options)
        if "sinks" in options and lacking == "CANN":
            raise RuntimeError("aclnnSparseFlashAttentionV2GetWorkspaceSize not in libopapi.so")
        return real(*arguments, **options)

    with_sinks, real = [], torch_npu.npu_sparse_flash_attention
    monkeypatch.setattr(torch_npu, real.__name__, recorded)
    monkeypatch.setattr(vendor, "_lacking", {})
    if lacking == "torch_npu":
        monkeypatch.setattr(vendor, "argument_names", lambda overload: ["query"])
    torch.manual_seed(0)
    requests = [mla_request(30, 2)]
    for sinks in (torch.randn(4), torch.randn(4), None):
        options = {"sinks": sinks, "return_lse": False, "backend": "torch_npu"}
        assert_attends_as_oracle(requests, stored(requests, page_size=16), 0.04, **options)
    expected = {"torch_npu": [0, 0, 0], "CANN": [1, 0, 0, 0], None: [1, 1, 0]}
    assert with_sinks == expected[lacking]


@on("A2")
def test_rows_with_no_key_do_not_depend_on_the_vendor(torch_npu, monkeypatch):
    def careless(*arguments, **options):
        return [x.where(x.isfinite() & (x != 0), torch.nan) for x in real(*arguments, **options)]

    real = torch_npu.npu_sparse_flash_attention
    monkeypatch.setattr(torch_npu, real.__name__, careless)
    torch.manual_seed(0)
    requests = [without_repeats(mla_request(30, queries)) for queries in (1, 2)]
    requests[1].indices[0] = -1
    assert_attends_as_oracle(requests, stored(requests), 0.04, backend="torch_npu")


@on("A2")
@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ({"heads": 129}, {}, r"heads: expected 1, 2, 4, .*got 129 \(the limit on A2 "),
        ({"dtype": torch.float32}, {}, "query: expected float16 or bfloat16"),
        ({"width": 256}, {}, "channels: expected 512, got 256"),
        ({"rope": 0}, {}, "channels, with no query_rope: expected 576, got 512"),
        ({"rope": 0, "width": 576}, {}, r"needs value to be key\[..., :512]"),
        ({"value_width": 512}, {}, "needs value to be key"),
        ({"cache_dtype": torch.half}, {}, "key: expected bfloat16, got float16"),
    ],
)
def test_a_call_outside_the_limits_is_refused_with_the_reason(torch_npu, shape, change, reason):
    given = stored([mla_request(20, 1, **shape)], page_size=16) | change
    with pytest.raises(BackendUnavailable, match=reason):
        npu_ops.sparse_attention(**given, scale=1, backend="torch_npu")


@on("A2", "A5")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.int32, FP8], ids=str)
@pytest.mark.parametrize("slots", [[5, -1, 0], [-1, -1, -1]])
def test_write_cache_is_one_scatter(torch_npu, monkeypatch, dtype, slots):
    def recorded(cache, indices, rows):
        seen.append(indices)
        return real(cache, indices, rows)

    seen, real = [], torch_npu.npu_scatter_nd_update_
    monkeypatch.setattr(torch_npu, real.__name__, recorded)
    expected, rows = torch.arange(12).view(6, 2), torch.arange(8, 14).view(3, 2)
    cache = expected.view(2, 3, 2).to(dtype)
    npu_ops.write_cache(cache, slots, rows.to(dtype), backend="torch_npu")
    if slots[0] != -1:
        expected[[5, 0]] = rows[[0, 2]]
    assert torch.equal(cache.view(6, 2).long(), expected)
    [indices] = seen
    assert bool((indices < 0).any()) == ("950" in torch_npu.npu.get_device_name())


def vendors(requests, layout="TND", page_size=16, also=()):
    """The keywords that serving code passes."""
    given = stored(requests, layout, page_size)
    ends = {name: given[name].cumsum(0).int() for name in ("query_lens", "key_lens")}
    lens = given | ends if layout == "TND" else given
    return {
        name: given.get(name) for name in ("query", "key", "value", "query_rope", "key_rope", *also)
    } | {
        "sparse_indices": given["indices"].sort(descending=True).values,
        "scale_value": 0.04,
        "block_table": given.get("block_table"),
        "actual_seq_lengths_query": lens["query_lens"],
        "actual_seq_lengths_kv": (given if page_size else lens)["key_lens"],
        "layout_query": layout,
        "layout_kv": "PA_BSND" if page_size else layout,
        "attention_mode": 2,
    }


def assert_close(out, requests):
    expected = torch.cat([oracle(each, 0.04)[0] for each in requests])
    torch.testing.assert_close(out.double(), expected, rtol=2e-2, atol=2e-2)


@on(None, "A2")
def test_an_entry_names_a_block_of_tokens(torch_npu):
    torch.manual_seed(0)
    [request] = requests = [mla_request(22, 1)]
    request.indices = torch.tensor([[[5, 1, -1]]])
    out, peak, total = torch.ops.npu.npu_sparse_flash_attention(
        **vendors(requests), sparse_block_size=4
    )
    request.indices = torch.tensor([[[20, 21, 4, 5, 6, 7]]])
    assert_close(out, requests)
    assert peak.shape == total.shape == (0,)


@on("A2")
@pytest.mark.parametrize("block", [1, 8])
def test_value_is_read_only_with_large_blocks(torch_npu, block):
    torch.manual_seed(0)
    [request] = requests = [mla_request(8, 1)]
    request.indices = torch.arange(8 // block).view(1, 1, -1)
    given = vendors(requests) | {"sparse_block_size": block}
    request.indices = torch.arange(8).view(1, 1, -1)
    attend = torch_npu.npu_sparse_flash_attention
    assert_close(attend(**given | {"value": given["key"].clone()})[0], requests)
    request.value = request.key if block == 1 else -request.key
    assert_close(attend(**given | {"value": -given["key"]})[0], requests)


@on("A2", "A5")
def test_older_chips_read_no_more_entries_than_visible_keys(torch_npu):
    torch.manual_seed(0)
    [request] = requests = [mla_request(2, 1)]
    request.indices = torch.tensor([[[1, 1, 0]]])
    out, _, _ = torch_npu.npu_sparse_flash_attention(**vendors(requests))
    if "950" not in torch_npu.npu.get_device_name():
        request.indices = request.indices[..., :2]
    assert_close(out, requests)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_softmax_max_and_sum(torch_npu, layout):
    torch.manual_seed(0)
    [request] = requests = [mla_request(9, 1, dtype=torch.float32)]
    request.indices = torch.tensor([[[7, 2, 2, -1]]])
    given = vendors(requests, layout, None) | {"value": None, "return_softmax_lse": True}
    _, peak, total = torch_npu.npu_sparse_flash_attention(**given)
    keys = torch.cat([request.key, request.key_rope], -1)[[7, 2, 2], 0]
    logits = torch.cat([request.query, request.query_rope], -1) @ keys.T * 0.04
    shape = (1, 1, 4) if layout == "TND" else (1, 1, 1, 4)
    torch.testing.assert_close(peak, logits.amax(-1).view(shape))
    torch.testing.assert_close(total, (logits - logits.amax(-1, True)).exp().sum(-1).view(shape))


def quantised_call(requests, page_size=16):
    given = vendors(requests, page_size=page_size, also=["key_scale"])
    parts = given.pop("key"), given.pop("key_rope"), given.pop("key_scale")
    rows = torch.cat([x.view(torch.int8) for x in parts], -1).view(parts[0].dtype)
    query = torch.cat([given["query"], given.pop("query_rope")], -1)
    modes = {"key_quant_mode": 2, "value_quant_mode": 2}
    return given | modes | {"query": query, "key": rows, "value": rows}


@on(None, "A5")
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("code", ["int8", "float8_e4m3fn", "hifloat8"])
def test_quantised_attention_reads_656_byte_rows(torch_npu, code, page_size):
    torch.manual_seed(0)
    requests = [mla_request(n, 2, cache_dtype=getattr(torch, code, FP8)) for n in (40, 5)]
    options, decoded = {}, []
    if code == "hifloat8":
        options = dict.fromkeys(("key_dtype", "value_dtype"), torch_npu.hifloat8)
        for each in requests:
            pair = npu_ops.npu_dynamic_block_quant(
                each.key.float() / 40, dst_type=290, round_mode="round", backend="reference"
            )
            decoded.append(npu_ops.block_dequant(*pair, backend="reference"))
            each.key, each.key_scale = pair[0].view(torch.int8), pair[1]
    given = quantised_call(requests, page_size) | options
    if options:
        given["key"] = given["value"] = given["key"].view(torch.uint8)
    for each, key in zip(requests, decoded, strict=False):
        each.key, each.key_scale = key, None
    assert_close(torch.ops.npu.npu_kv_quant_sparse_flash_attention(**given), requests)


@on("A2")
@pytest.mark.parametrize(
    ("quantised", "change", "message"),
    [
        (False, {"attention_mode": 0}, "attention_mode: expected 2, got 0"),
        (False, {"sparse_block_size": 32}, "sparse_block_size: expected 1, 2, 4, 8 or 16, got 32"),
        (False, {"query_rope": None}, "query_rope: expected a tensor"),
        (False, {"value": torch.zeros(2, 16, 1, 512)}, "value: expected bfloat16"),
        (False, {"value": torch.zeros(2, 16, 1, 8).bfloat16()}, r"value's shape: .*512], got"),
        (False, {"sinks": torch.ones(4)}, "sinks: expected None"),
        (False, {"return_softmax_lse": True}, "with PA_BSND: expected False"),
        (False, {"layout_kv": "BSND"}, "layout_kv: expected TND or PA_BSND"),
        (False, {"sparse_indices": torch.tensor([[[-1, 3]]]).int()}, r"\[0, 0, 1]: expected -1"),
        (False, {"sparse_indices": torch.tensor([[[20]]]).int()}, "sparse_indices.*got 20"),
        (False, {"sparse_indices": torch.zeros(5, 1, 2).int()}, r"sparse_indices.*\[1, 1, 2]"),
        (False, {"actual_seq_lengths_kv": torch.tensor([99]).int()}, "actual_seq_lengths_kv"),
        (True, {"key_quant_mode": 0}, "key_quant_mode: expected 2, got 0"),
        (True, {"tile_size": 64}, "tile_size: expected 128, got 64"),
        (True, {"key": torch.zeros(2, 16, 1, 512).char()}, r"key: expected shape .*656"),
        (
            True,
            dict.fromkeys(("key", "value"), torch.zeros(2, 16, 1, 656).to(FP8)),
            "key: expected int8",
        ),
    ],
)
def test_the_stand_in_refuses_what_the_chip_refuses(torch_npu, quantised, change, message):
    requests = [mla_request(20, 1, cache_dtype=torch.int8 if quantised else None)]
    name = f"npu_{'kv_quant_' * quantised}sparse_flash_attention"
    with pytest.raises(ParametersInvalid, match=message):
        getattr(torch_npu, name)(**(quantised_call if quantised else vendors)(requests) | change)
