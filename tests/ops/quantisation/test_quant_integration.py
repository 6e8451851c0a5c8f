"""The quantisation ops as citizens of torch."""

import pytest
import torch

import npu_ops
from npu_ops._core import op as registration

from support.inputs.quantisation import gaussian

FP8 = torch.float8_e4m3fn


def every_op(x, counts, out):
    y, scale = npu_ops.npu_dynamic_block_quant(x, dst_type=FP8, row_block_size=2, min_scale=0.5)
    pairs = [
        (y, scale),
        npu_ops.npu_dynamic_quant(x, smooth_scales=x[0, 0], quant_mode="pertensor"),
        npu_ops.fa_block_quant_preprocess(x[None], layout="BSND", dst_type=292),
        npu_ops.per_token_quant(x[0], use_ue8m0=True),
        npu_ops.per_token_quant_padding(x[0]),
        npu_ops.masked_per_token_quant(x, counts, 64),
        npu_ops.per_token_quant(x[1], out=out),
    ]
    restored = npu_ops.block_dequant(y, scale, row_block_size=2, dtype=torch.float16)
    return [(codes.float(), scales * 2) for codes, scales in pairs], restored


def run_every_op(function, rows, **options):
    x = gaussian(2, rows, 200).requires_grad_(options.get("grad", False))
    out = torch.zeros(rows, 200, dtype=FP8), torch.zeros(rows, 2)
    return function(x, torch.tensor([rows, 2]), out), out[0].float(), out[1]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("compiler", "dynamic"), [("inductor", False), ("aot_eager", True)])
@pytest.mark.full
def test_compiles_to_one_graph(compiler, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(every_op, fullgraph=True, backend=compiler, dynamic=dynamic)
    assert_equal(run_every_op(compiled, 5), run_every_op(every_op, 5))
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_equal(run_every_op(compiled, 11), run_every_op(every_op, 11))


def test_compiled_code_follows_the_range_setting_and_warns_of_keywords(monkeypatch):
    def scales(x):
        return npu_ops.per_token_quant(x)[1], npu_ops.fa_block_quant_preprocess(
            x[None, None], tag=1
        )

    compiled = torch.compile(scales, fullgraph=True, backend="aot_eager")
    for setting, divisor in (("0", 448), ("1", 64)):
        monkeypatch.setenv("PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE", setting)
        with pytest.warns(UserWarning, match="ignores tag"):
            assert compiled(torch.full((1, 1), float(divisor)))[0].item() == 1


def test_modes_defaults_and_grad_change_nothing(backend):
    expected = run_every_op(every_op, 5)
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert_equal(run_every_op(every_op, 5), expected)
    (pairs, restored), _, _ = actual = run_every_op(every_op, 5, grad=True)
    assert_equal(actual, expected)
    assert not any(each.requires_grad for each in (restored, *sum(pairs, ())))


def test_bytes_ignore_flush_denormal(isa):
    x = gaussian(4, 256) * 1e-39
    expected = npu_ops.npu_dynamic_block_quant(x)
    assert expected[0].any()
    torch.set_flush_denormal(True)
    try:
        actual = npu_ops.npu_dynamic_block_quant(x)
    finally:
        torch.set_flush_denormal(False)
    assert_equal(actual, expected)


def test_floats_and_dtypes_count_in_a_replays_signature(isa):
    x, scale = torch.full((1, 4), 127.0), torch.ones(1, 1)
    for _ in range(2):
        for min_scale in (2.0, 4.0):
            assert npu_ops.npu_dynamic_block_quant(x, min_scale=min_scale)[1] == 1 / min_scale
        for dtype in (torch.float16, torch.bfloat16):
            assert_equal(npu_ops.block_dequant(x.char(), scale, dtype=dtype), x.to(dtype))


def test_on_a_device_hifloat8_reads_no_value(monkeypatch):
    monkeypatch.setattr(registration, "skip_kernel", registration.run_kernel)
    pair = npu_ops.npu_dynamic_quant(torch.empty(5, 9, device="meta"), dst_type=290)
    assert npu_ops.block_dequant(pair[0], pair[1][:, None]).is_meta
