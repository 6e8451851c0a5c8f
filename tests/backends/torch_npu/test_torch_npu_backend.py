"""The torch_npu back end's values and routing, with the stand-in enforcing each chip's limits."""

import json
import random
from functools import partial

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable, dispatch, testing
from npu_ops.backends import BACKENDS
from npu_ops.backends.ascend.chips import CANN_VERSIONS
from npu_ops.backends.torch_npu import vendor
from npu_ops.bench import npu
from npu_ops.cli import main, targets

from support.inputs.indexer import (
    LAYOUTS,
    assert_selects_as_oracle,
    random_requests,
    scattered,
    stored,
)
from support.inputs.quantisation import gaussian
from support.playing import playing

indexer = partial(npu_ops.lightning_indexer, backend="torch_npu")
on = partial(pytest.mark.parametrize, "torch_npu", indirect=True)


@pytest.mark.parametrize("seed", range(120))
def test_random_indexer_calls_select_as_the_oracle(seed):
    pick = random.Random(seed)
    chip, layout = pick.choice(["A2", "A3", "A5"]), pick.choice(LAYOUTS)
    dtypes = [torch.int8, torch.bfloat16, torch.half] + [torch.float8_e4m3fn] * (chip == "A5")
    dtype, count = pick.choice(dtypes), pick.randint(1, 3)
    lens = [[pick.choice([0, 1, pick.randint(2, most)]) for _ in range(count)] for most in (90, 4)]
    factors = pick.choice([torch.half, torch.bfloat16, torch.float32])
    requests = random_requests(*lens, pick.choice([5, 8]), 128, dtype, factors=factors, seed=seed)
    fp32_allowed = dtype == torch.float8_e4m3fn and pick.random() < 0.5
    no_query_scale, no_key_scale = pick.random() < 0.3, dtype.itemsize > 1 or pick.random() < 0.3
    for each in requests:
        each.query_scale = None if no_query_scale else each.query_scale
        scale = each.key_scale.float() if fp32_allowed else each.key_scale.half()
        each.key_scale = None if no_key_scale else scale

    index_dtype = pick.choice([torch.int32, torch.int64])
    given = stored(requests, layout, pick.choice([None, 16, 48]), pick.randint(0, 2), index_dtype)
    given = {name: x if name == "layout" else scattered(x, pick) for name, x in given.items()}
    rounding = pick.choice(["fp32", "ascend"]) if dtype == torch.int8 else "fp32"
    options = {"causal": pick.random() < 0.7, "rounding": rounding}
    in_order = pick.random() < 0.7
    with playing(chip, pick.choice(CANN_VERSIONS)):
        indices = indexer(**given, **options, top_k=pick.choice([1, 12]), sorted=in_order)

    exact = chip != "A5" and (dtype != torch.int8 or rounding == "ascend")
    tolerance = {"sorted": in_order and chip != "A5", "rtol": 1e-5 if exact else 2e-2}
    assert_selects_as_oracle(indices, requests, layout, **options, **tolerance)
    if not in_order:
        assert (indices.masked_fill(indices < 0, 999).diff() >= 0).all()


@on(["A2"])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_fp32_rounding_keeps_weights_that_fp16_cannot_hold(torch_npu, size):
    [request] = requests = random_requests([90], [2], 8, 128)
    request.weights, request.key_scale = request.weights * size, request.key_scale.half()
    assert_selects_as_oracle(indexer(**stored(requests), top_k=9), requests, "BSND", rtol=2e-3)


@on(["A3"])
def test_decode_and_out(torch_npu):
    given = testing.decode_inputs(testing.indexer_inputs([300, 0, 2], 3, layout="TND"))
    out = torch.zeros(9, 1, 4096, dtype=torch.int32)[..., ::2]
    assert npu_ops.lightning_indexer_decode(**given, topk_res=out, backend="torch_npu") is out
    assert torch.equal(out, npu_ops.lightning_indexer_decode(**given))


@on(["A2"])
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_rows_outside_every_request_do_not_depend_on_the_vendor(torch_npu, monkeypatch, layout):
    real = torch_npu.npu_quant_lightning_indexer
    monkeypatch.setattr(torch_npu, real.__name__, lambda *a, **k: real(*a, **k).clamp(min=0))
    requests = random_requests([30, 30], [1, 2], 8, 128, factors=torch.half)
    indices = indexer(**stored(requests, layout, spare=2), top_k=4, rounding="ascend")
    assert_selects_as_oracle(indices, requests, layout, rounding="ascend")


@on(["A2"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_values_that_a_device_does_not_check_are_clamped(torch_npu, monkeypatch, page_size):
    monkeypatch.setitem(BACKENDS, "torch_npu", BACKENDS["torch_npu"]._replace(checks_values=True))
    given = testing.indexer_inputs([20, 20], layout="TND", page_size=page_size)
    given |= {"key_lens": [2**40, -5], "query_lens": [1, 7]}
    if page_size:
        given["block_table"] = [[-1, 2**33], [0, 0]]
    assert (indexer(**given, top_k=1).flatten() >= 0).tolist() == [True, False]


BLOCK, ROW = npu_ops.npu_dynamic_block_quant, npu_ops.npu_dynamic_quant
FLASH = npu_ops.fa_block_quant_preprocess
SMOOTH = gaussian(2, 130)


@on(["A5"])
@pytest.mark.filterwarnings("ignore:.*no hifloat8 kernel")
@pytest.mark.parametrize(
    ("op", "shape", "options", "operator"),
    [
        (BLOCK, (3, 5, 130), {"min_scale": 80}, BLOCK),
        (BLOCK, (2, 70, 130), {"row_block_size": 64, "dst_type": torch.float8_e5m2}, BLOCK),
        (BLOCK, (70, 100), {"row_block_size": 99, "col_block_size": 10**6}, BLOCK),
        (BLOCK, (5, 130), {"dst_type": 290, "round_mode": "round", "dst_type_max": 56}, BLOCK),
        (BLOCK, (0, 130), {}, None),
        (FLASH, (2, 130, 3, 72), {"layout": "BSND"}, BLOCK),
        (FLASH, (2, 3, 1, 128), {"block_size": 256}, BLOCK),
        (ROW, (2, 3, 2, 2, 130), {"dst_type": torch.float8_e4m3fn}, ROW),
        (ROW, (2, 3, 130), {"quant_mode": "pertensor", "smooth_scales": SMOOTH[0]}, ROW),
        (ROW, (2, 3, 130), {"smooth_scales": SMOOTH, "group_index": [1, 6]}, ROW),
        (ROW, (3, 0), {}, None),
    ],
)
def test_quantising_is_one_call_of_the_vendors(
    torch_npu, monkeypatch, op, shape, options, operator
):
    made, real = [], vendor.call

    def recorded(name, *arguments, **keywords):
        made.append((name, real(name, *arguments, **keywords)))
        return made[-1][1]

    monkeypatch.setattr(vendor, "call", recorded)
    x = gaussian(*shape)
    actual = op(x, **options, backend="torch_npu")
    torch.testing.assert_close(actual, op(x, **options, backend="reference"), rtol=0, atol=0)
    assert [name for name, _ in made] == ([operator.__name__] if operator else [])
    for _, results in made:  # and its results are returned, not copied
        assert [each.data_ptr() for each in results] == [each.data_ptr() for each in actual]


@on(["A5"])
def test_out_receives_the_vendors_results(torch_npu):
    x = gaussian(1, 2, 130, 128)
    expected = FLASH(x)
    out = tuple(torch.zeros_like(each) for each in expected)
    assert FLASH(x, out=out, backend="torch_npu")[0] is out[0]
    torch.testing.assert_close(out, expected, rtol=0, atol=0)


@on(["A2"])
@pytest.mark.parametrize(("shape", "k"), [({"heads": 65}, 4), ({}, 4096), ({"head_dim": 64}, 4)])
def test_a_call_outside_the_vendors_limits_selects_from_every_score(torch_npu, shape, k):
    inputs = testing.indexer_inputs([9], **shape)
    scores = npu_ops.lightning_indexer_scores(**inputs, backend="reference")
    testing.assert_valid_selection(indexer(**inputs, top_k=k), scores)


@pytest.fixture
def as_if_on_the_device(monkeypatch):
    """Has the dispatcher choose the back end by itself, for CPU tensors."""
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(vendor, "_lacking", {})
    monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cpu"]._replace(device_type="other"))
    monkeypatch.setitem(BACKENDS, "torch_npu", BACKENDS["torch_npu"]._replace(device_type="cpu"))


@on(["A2"])
@pytest.mark.usefixtures("as_if_on_the_device")
def test_an_operator_that_cann_lacks_is_tried_once(torch_npu, monkeypatch):
    calls = []

    def lacking(*arguments, **options):
        calls.append(arguments)
        name = "aclnnDynamicBlockQuant"
        raise RuntimeError(f"{name} or {name}GetWorkspaceSize not in libopapi.so\nframe #0")

    monkeypatch.setattr(torch_npu, "npu_dynamic_block_quant", lacking)
    x = gaussian(3, 7)
    with pytest.warns(UserWarning, match="slow reference .*this CANN cannot run .*libopapi.so"):
        results = [BLOCK(x), BLOCK(x)]
    torch.testing.assert_close(results, [BLOCK(x, backend="reference")] * 2, rtol=0, atol=0)
    with pytest.raises(BackendUnavailable, match="this CANN cannot run"):
        BLOCK(x, backend="torch_npu")
    assert len(calls) == 1


@on(["A2"])
def test_other_errors_of_the_vendors_are_not_hidden(torch_npu, monkeypatch):
    def failing(*arguments, **options):
        raise RuntimeError("NPU out of memory")

    monkeypatch.setattr(torch_npu, "npu_dynamic_quant", failing)
    with pytest.raises(RuntimeError, match=r"^NPU out of memory"):
        ROW(gaussian(3, 7), backend="torch_npu")
    monkeypatch.delattr(torch_npu, "npu_dynamic_quant")
    with pytest.raises(BackendUnavailable, match="this torch_npu has no npu_dynamic_quant"):
        ROW(gaussian(3, 7), backend="torch_npu")


def test_the_back_end_needs_a_chip_that_it_knows(torch_npu, monkeypatch):
    assert "name one with install(chip=...)" in dispatch.unusable_reason("torch_npu")
    monkeypatch.setattr(torch_npu.npu, "get_soc_version", lambda: 202)
    monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda: "Ascend310P3")
    assert dispatch.unusable_reason("torch_npu") == "it knows A2, A3 and A5, not Ascend310P3"


@on(["A5"])
def test_the_stand_in_is_never_chosen_but_can_be_forced_from_the_environment(
    torch_npu, monkeypatch
):
    assert npu_ops.describe_backend("npu_dynamic_quant").startswith("cpu")
    monkeypatch.setenv("NPU_OPS_BACKEND", "torch_npu")
    assert ROW(torch.ones(1, 2).half())[0].tolist() == [[127, 127]]


@on(["A2", "A5"])
def test_check_passes_and_can_fail(torch_npu, monkeypatch, capsys):
    assert main(["check", "--backend", "torch_npu"]) == 0
    assert f"{16 if vendor.chip().name == 'A5' else 13} ok, 0 failed" in capsys.readouterr().out

    real = vendor.call
    monkeypatch.setattr(vendor, "call", lambda name, x, *a, **k: real(name, x.roll(1, -1), *a, **k))
    assert main(["check", "--backend", "torch_npu"]) == 1
    rows = capsys.readouterr().out.splitlines()
    passed = {row.split()[1] for row in rows if "| ok" in row}
    assert passed == {"lightning_indexer_scores", "topk"}  # they call no operator of the vendor's


@on(["A2"])
def test_bench_times_a_device_beside_the_vendors_call(torch_npu, monkeypatch, capsys):
    monkeypatch.setattr(targets, "device_for", lambda name, simulate: "cpu")
    monkeypatch.setattr(npu, "DECODES", [(2, 2, 200)])
    monkeypatch.setattr(npu, "TOKENS", [3])
    assert main(["bench", "--backend", "torch_npu", "--json", "--seconds", "0"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert {result["op"] for result in results} == set(npu.CASES)
    assert all(result["peer"].startswith("npu_") and result["seconds"] > 0 for result in results)


def test_bench_says_why_it_has_nothing_to_time(capsys):
    assert main(["bench", "--backend", "torch_npu"]) == 2
    assert "torch_npu is not installed" in capsys.readouterr().err
