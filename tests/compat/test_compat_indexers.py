"""The stand-in's two indexers: the vendor's layouts and results, and each chip's limits."""

import numpy as np
import pytest
import torch

from npu_ops import ParametersInvalid, compat

from support.inputs.indexer import assert_selects_as_oracle, by_request, random_requests, stored
from support.oracles import indexer as oracle
from support.oracles import quantisation as quant_oracle

KEY_LENS, QUERY_LENS = [150, 0, 1, 40], [2, 1, 3, 0]
STORAGES = [("BSND", None), ("BSND", 16), ("TND", None), ("TND", 32)]
on_chips = pytest.mark.parametrize("torch_npu", [None, "A2", "A3", "A5"], indirect=True)


def problem(dtype=torch.int8, layout="TND", page_size=16, heads=8, width=128, **changes):
    factors = torch.half if dtype.itemsize == 1 else dtype
    requests = random_requests(KEY_LENS, QUERY_LENS, heads, width, dtype, factors=factors)
    for request in requests if dtype.itemsize > 1 else ():
        request.query_scale = request.key_scale = None
    return requests, as_vendor(requests, layout, page_size) | changes


def as_vendor(requests, layout, page_size):
    ours = stored(requests, layout, page_size, spare=2)
    layout_key = "PA_BSND" if page_size else layout
    given = {name: ours[name] for name in ("query", "key", "weights")}
    if "key_scale" in ours:
        given |= {"query_dequant_scale": ours["query_scale"], "query_quant_mode": 0}
        given |= {"key_dequant_scale": ours["key_scale"], "key_quant_mode": 0}
    for side, side_layout in (("query", layout), ("key", layout_key)):
        lens = ours[f"{side}_lens"]
        given[f"actual_seq_lengths_{side}"] = lens.cumsum(0).int() if side_layout == "TND" else lens
    rest = {"layout_query": layout, "layout_key": layout_key, "sparse_count": 20}
    return given | rest | {"block_table": ours.get("block_table")}


def select(torch_npu, given):
    if "key_quant_mode" in given:
        return torch_npu.npu_quant_lightning_indexer(**given)
    return torch_npu.npu_lightning_indexer(**given)[0]


def is_a5(request):
    return request.node.callspec.params["torch_npu"] == "A5"


@on_chips
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("layout", "page_size"), STORAGES)
@pytest.mark.parametrize("mode", [0, 3])
def test_selects_as_the_oracle(torch_npu, request, dtype, layout, page_size, mode):
    requests, given = problem(dtype, layout, page_size, sparse_mode=mode)
    indices = select(torch_npu, given)
    assert (indices.shape, indices.dtype) == ((*given["query"].shape[:-2], 1, 20), torch.int32)
    rounding = "ascend" if dtype == torch.int8 else "fp32"
    tolerance = {"sorted": False, "rtol": 2**-7} if is_a5(request) else {"rtol": 1e-5}
    assert_selects_as_oracle(
        indices, requests, layout, causal=mode == 3, rounding=rounding, **tolerance
    )


def test_int8_rounds_as_ascend(torch_npu):
    requests, _ = problem()
    for request in requests:  # products that fp16 holds to a bit or two
        request.weights, request.query_scale = request.weights / 4096, request.query_scale / 4096
    rows = by_request(select(torch_npu, as_vendor(requests, "TND", 16)), requests, "TND", -1)[0]
    ascend, fp32 = (oracle.scores(requests[0], rounding=each)[-1] for each in ("ascend", "fp32"))
    assert oracle.top(fp32, 20) != rows[-1].tolist() == oracle.top(ascend, 20)


@pytest.mark.parametrize(
    ("torch_npu", "best", "both"),
    [("A3", [1], [1, 0, -1]), ("A5", [0], [0, 1, -1])],
    indirect=["torch_npu"],
)
def test_a5_selects_on_bfloat16_scores_in_no_order(torch_npu, best, both):
    query, key = torch.zeros(1, 1, 8, 128).half(), torch.zeros(1, 2, 1, 128).half()
    query[..., 0], key[0, :, 0, 0] = 1, torch.tensor([1, 1.001])
    for expected in (best, both):
        given = query, key, torch.ones(1, 1, 8).half()
        indices, _ = torch_npu.npu_lightning_indexer(*given, sparse_count=len(expected))
        assert indices.flatten().tolist() == expected


@on_chips
def test_values_are_empty_unless_asked_for(torch_npu):
    requests, given = problem(torch.bfloat16, "BSND", None)
    _, values = torch_npu.npu_lightning_indexer(**given)
    assert (values.shape, values.dtype) == ((0,), torch.bfloat16)
    indices, values = torch_npu.npu_lightning_indexer(**given, return_value=True)
    expected = torch.from_numpy(oracle.scores(requests[0])).gather(1, indices[0, :2, 0].long())
    torch.testing.assert_close(values[0, :2, 0], expected.bfloat16())
    assert (values[indices < 0] == -torch.inf).all()


@pytest.mark.parametrize("torch_npu", [None, "A5"], indirect=True)
def test_fp8_and_hifloat8(torch_npu):
    requests, given = problem(torch.float8_e4m3fn)
    assert_selects_as_oracle(select(torch_npu, given), requests, "TND", sorted=False, rtol=2**-7)

    requests = random_requests([60], [2], 8, 128, torch.bfloat16)
    [request], values = requests, torch.from_numpy(np.array(quant_oracle.values("hifloat8")))
    codes = [
        torch.randint(0x08, 0x20, x.shape) + 0x80 * (x < 0) for x in (request.query, request.key)
    ]
    request.weights = request.weights.bfloat16()
    request.query, request.key = (each.to(torch.int8) for each in codes)
    given = as_vendor(requests, "BSND", None) | {"query_dtype": 290, "key_dtype": 290}
    given |= {name: given[name].view(torch.uint8) for name in ("query", "key")}
    request.query, request.key = (values[each] for each in codes)
    assert_selects_as_oracle(select(torch_npu, given), requests, "BSND", sorted=False, rtol=2**-7)


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


@on_chips
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"actual_seq_lengths_query": lengths(0, 2, 3, 6, 6)},
            r"query: .*no leading 0, got .*\[0, 2",
        ),
        ({"actual_seq_lengths_query": lengths(2, 1, 3, 0)}, r"query\[1\]: expected cumulative"),
        ({"actual_seq_lengths_query": lengths(2, 3, 6, 9)}, "query: .*an end of at most 8, got 9"),
        ({"actual_seq_lengths_query": None}, "actual_seq_lengths_query: .*got None"),
        (
            {"actual_seq_lengths_key": lengths(150, 0, -2, 40)},
            r"actual_seq_lengths_key\[2\]: .*got -2",
        ),
        ({"layout_query": "BNSD"}, "layout_query: .*BNSD"),
        ({"layout_key": "BSND"}, "layout_key: .*TND.*PA_BSND, got '?BSND"),
        ({"layout_key": "TND"}, "block_table: expected None, since layout_key is TND"),
        ({"block_table": None}, "block_table: expected a tensor"),
        ({"sparse_mode": 9}, "sparse_mode: expected 0 or 3, got 9"),
        ({"pre_tokens": 5}, "pre_tokens: .*got 5"),
        ({"next_tokens": 0}, "next_tokens: .*got 0"),
        ({"sparse_count": -1}, "sparse_count: .*got -1"),
        ({"weights": None}, "weights: expected a tensor"),
    ],
)
def test_bad_arguments_have_the_vendors_names(torch_npu, dtype, change, message):
    with pytest.raises(ParametersInvalid, match=message):
        select(torch_npu, problem(dtype, **change)[1])


def test_cumulative_lengths_with_a_leading_zero_for_two_requests(torch_npu):
    given = as_vendor(random_requests([5, 5], [1, 1], factors=torch.half), "TND", 16)
    with pytest.raises(ParametersInvalid, match=r"2 cumulative .* no leading 0, got .*\[0, 1, 2\]"):
        select(torch_npu, given | {"actual_seq_lengths_query": lengths(0, 1, 2)})
    assert select(torch_npu, given | {"actual_seq_lengths_query": lengths(0, 2)})[0, 0, 3] >= 0


def test_quantisation_modes_and_dtype_names(torch_npu):
    for name, value in {"query_quant_mode": 1, "key_quant_mode": 2, "key_dtype": 258}.items():
        with pytest.raises(ParametersInvalid, match=f"{name}: .*got {value}"):
            select(torch_npu, problem(**{name: value})[1])


def converted(name, dtype, base=torch.int8):
    return {"dtype": base, name: problem(base)[1][name].to(dtype)}


@pytest.mark.parametrize(
    ("options", "refused_on", "message"),
    [
        ({"dtype": torch.float8_e4m3fn}, "A2 A3", "query: .*got float8_e4m3fn"),
        ({"dtype": torch.float32}, "A2 A3 A5", "query: .*got float32"),
        ({"heads": 5}, "A5", "heads: expected 8, 16, 24, 32 or 64, got 5"),
        ({"heads": 65}, "A2 A3 A5", "heads: .*got 65"),
        ({"width": 64}, "A2 A3 A5", "channels: expected 128, got 64"),
        ({"page_size": 24}, "A2 A3 A5", "block size: .*multiple of 16 up to 1024, got 24"),
        ({"sparse_count": 3072}, "A2 A3 A5", "sparse_count: expected 1 to 2048, got 3072"),
        ({"sparse_count": 3072, "dtype": torch.half}, "", ""),
        ({"sparse_count": 3000, "dtype": torch.half}, "A2 A3 A5", "sparse_count: .*got 3000"),
        ({"return_value": True, "dtype": torch.half}, "A2 A3 A5", "return_value, with PA_BSND"),
        ({"layout_query": "tnd"}, "A2 A3 A5", "layout_query: .*got tnd"),
        ({"actual_seq_lengths_key": KEY_LENS}, "A2 A3 A5", "key: expected a tensor"),
        (converted("block_table", torch.int64), "A2 A3 A5", "block_table: expected int32"),
        (
            converted("key_dequant_scale", torch.float32),
            "A2 A3 A5",
            "got .float16, float16, float32",
        ),
        (converted("weights", torch.float32, torch.half), "A5", "weights: .*got float32"),
        (converted("weights", torch.bfloat16, torch.half), "A2 A3 A5", "weights: .*got bfloat16"),
    ],
)
@pytest.mark.parametrize("chip", [None, "A2", "A3", "A5"])
def test_each_chips_limits(chip, options, refused_on, message):
    _, given = problem(**options)
    with compat.install(chip):
        if chip in refused_on.split():
            with pytest.raises(ParametersInvalid, match=message):
                select(compat.torch_npu, given)
        else:
            assert (select(compat.torch_npu, given)[0, 0, :20] >= 0).all()


def test_a_chip_refuses_an_empty_query():
    given = torch.zeros(1, 0, 8, 128).half(), torch.zeros(1, 4, 1, 128).half(), torch.zeros(1, 0, 8)
    assert compat.torch_npu.npu_lightning_indexer(*given)[0].shape == (1, 0, 1, 2048)
    with compat.install("A2"), pytest.raises(ParametersInvalid, match=r"query: .*not empty"):
        compat.torch_npu.npu_lightning_indexer(*given)


@on_chips
@pytest.mark.full
def test_through_torch_ops_and_torch_compile(torch_npu):
    _, given = problem()
    expected = select(torch_npu, given)
    for module in (torch_npu, torch.ops.npu):
        torch.compiler.reset()
        compiled = torch.compile(select, fullgraph=True, backend="aot_eager")
        assert torch.equal(select(module, given), expected)
        assert torch.equal(compiled(module, given), expected)
