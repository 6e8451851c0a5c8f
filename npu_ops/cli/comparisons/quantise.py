from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import npu_ops
from npu_ops.cli.comparisons.target import REFERENCE, Case, Cases, Target, check_equal
from npu_ops.ops.quantisation import inputs as quant_inputs

_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_FORMATS = [{"dst_type": code} for code in _CODES]
_RANGES = [{"fine_grained_range": False}, {"fine_grained_range": True}, {"use_ue8m0": True}]


def _dequant_cases() -> Iterator[Case]:
    every_code = torch.arange(4 * 256).to(torch.uint8).view(4, 256)
    scales = torch.randn(2, 3, generator=torch.Generator().manual_seed(0))
    for code in _CODES:
        for dtype in quant_inputs.DTYPES:
            options = {"row_block_size": 3, "col_block_size": 100, "dtype": dtype}
            arguments = every_code.view(code), scales
            yield partial(check_equal, npu_ops.block_dequant, arguments, options)


def _check_quantising(
    op: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    options: dict[str, Any],
    target: Target,
) -> None:
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x[..., 1, :] = 0
    if not target.is_vendor:
        x.view(-1)[:4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-30])
    (codes, scales), expected = (
        each.run(op, x.to(dtype), **options) for each in (target, REFERENCE)
    )
    rtol = 1e-6 if target.is_vendor else 0
    torch.testing.assert_close(scales, expected[1], rtol=rtol, atol=0, equal_nan=True)
    # Neighbouring bytes are neighbouring values, except in hifloat8.
    steps = (codes.view(torch.int8).int() - expected[0].view(torch.int8).int()).abs()
    most_steps, most_share = (1, 0.01) if target.is_vendor else (0, 0)
    if steps.max() > most_steps or steps.bool().float().mean() > most_share:
        raise AssertionError(f"{int(steps.bool().sum())} codes differ, by up to {int(steps.max())}")


def _quantising(
    op: Callable[..., Any], shape: tuple[int, ...], *cases: dict[str, Any]
) -> dict[str, Cases]:
    def each_case() -> Iterator[Case]:
        for dtype in quant_inputs.DTYPES:
            yield from (partial(_check_quantising, op, shape, dtype, each) for each in cases)

    return {op.__name__: each_case}


CHECKS: dict[str, Cases] = {
    **_quantising(
        npu_ops.npu_dynamic_block_quant,
        (70, 300),
        *_FORMATS,
        {"row_block_size": 64, "min_scale": 50},
    ),
    **_quantising(npu_ops.npu_dynamic_quant, (2, 9, 300), *_FORMATS, {"quant_mode": "pertensor"}),
    **_quantising(
        npu_ops.fa_block_quant_preprocess,
        (1, 130, 2, 72),
        *_FORMATS,
        {"layout": "BSND"},
        {"block_size": 1, "dst_type": torch.int8},
    ),
    **_quantising(npu_ops.per_token_quant, (5, 500), *_RANGES),
    **_quantising(npu_ops.per_token_quant_padding, (5, 500), *_RANGES),
    **_quantising(npu_ops.masked_per_token_quant, (3, 5, 500), {"recv_expert_count": [5, 0, 2]}),
    "block_dequant": _dequant_cases,
}
