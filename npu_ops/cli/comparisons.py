"""For each op, a function of (back end, device) that raises if it and the reference differ."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import npu_ops
from npu_ops import testing
from npu_ops.layout import LAYOUTS
from npu_ops.ops import quant_inputs
from npu_ops.ops.indexer_inputs import DTYPES

_KEY_LENS, _TOP_K = (2500, 0, 131), 256


def _indexer_cases(device: str) -> Iterator[dict[str, Any]]:
    """V3.2's shape on pages, and an odd one on dense keys, for each dtype and rounding."""
    kinds = [(dtype, "fp32") for dtype in DTYPES] + [(torch.int8, "ascend")]
    for seed, (dtype, rounding) in enumerate(kinds):
        shared: dict[str, Any] = {"dtype": dtype, "seed": seed, "device": device}
        odd = {"heads": 5, "head_dim": 37, "layout": LAYOUTS[seed % 3], "page_size": None}
        for options in (shared, shared | odd):
            inputs = testing.indexer_inputs(_KEY_LENS, (2, 1, 3), **options)
            yield inputs | {"rounding": rounding}


def _expected_scores(inputs: dict[str, Any]) -> torch.Tensor:
    return npu_ops.lightning_indexer_scores(**inputs, backend="reference")


def _check_indexer(backend: str, device: str) -> None:
    for inputs in _indexer_cases(device):
        indices = npu_ops.lightning_indexer(**inputs, top_k=_TOP_K, backend=backend)
        testing.assert_valid_selection(indices, _expected_scores(inputs))


def _check_scores(backend: str, device: str) -> None:
    for inputs in _indexer_cases(device):
        scores = npu_ops.lightning_indexer_scores(**inputs, backend=backend)
        testing.assert_scores_close(scores, _expected_scores(inputs))


def _check_decode(backend: str, device: str) -> None:
    inputs = testing.indexer_inputs(_KEY_LENS, 2, layout="TND", device=device)
    indices = npu_ops.lightning_indexer_decode(**testing.decode_inputs(inputs), backend=backend)
    testing.assert_valid_selection(indices, _expected_scores(inputs | {"rounding": "ascend"}))


def _check_topk(backend: str, device: str) -> None:
    distinct = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0)).to(device)
    lengths = torch.tensor([20_000, 0, 100], device=device)
    for scores in (distinct, distinct.round(), distinct.log(), distinct.bfloat16()):
        for in_order in (True, False):
            actual, expected = (
                npu_ops.topk(scores, _TOP_K, lengths, sorted=in_order, backend=name)
                for name in (backend, "reference")
            )
            if not torch.equal(actual, expected):
                raise AssertionError(f"{int((actual != expected).sum())} positions differ")


def _check_quantising(
    op: Callable[..., Any],
    shape: tuple[int, ...],
    cases: list[dict[str, Any]],
    backend: str,
    device: str,
) -> None:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values.view(-1)[:4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-30])
    values[..., 1, :] = 0
    for dtype in quant_inputs.DTYPES:
        for options in cases:
            x = values.to(device, dtype)
            (codes, scales), expected = (
                op(x, **options, backend=name) for name in (backend, "reference")
            )
            torch.testing.assert_close(
                codes.view(torch.uint8), expected[0].view(torch.uint8), rtol=0, atol=0
            )
            torch.testing.assert_close(scales, expected[1], rtol=0, atol=0, equal_nan=True)


def _check_dequant(backend: str, device: str) -> None:
    every_code = torch.arange(4 * 256, device=device).to(torch.uint8).view(4, 256)
    scales = torch.randn(2, 3, generator=torch.Generator().manual_seed(0)).to(device)
    dequant = partial(npu_ops.block_dequant, row_block_size=3, col_block_size=100)
    for code in _CODES:
        for dtype in quant_inputs.DTYPES:
            actual, expected = (
                dequant(every_code.view(code), scales, dtype=dtype, backend=name)
                for name in (backend, "reference")
            )
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _quantising(
    op: Callable[..., Any], shape: tuple[int, ...], *cases: dict[str, Any]
) -> dict[str, Callable[[str, str], None]]:
    return {op.__name__: partial(_check_quantising, op, shape, list(cases))}


_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_FORMATS = [{"dst_type": code} for code in _CODES]
_RANGES = [{"fine_grained_range": False}, {"fine_grained_range": True}, {"use_ue8m0": True}]

CHECKS: dict[str, Callable[[str, str], None]] = {
    "lightning_indexer": _check_indexer,
    "lightning_indexer_decode": _check_decode,
    "lightning_indexer_scores": _check_scores,
    "topk": _check_topk,
    **_quantising(
        npu_ops.npu_dynamic_block_quant,
        (70, 300),
        *_FORMATS,
        {"row_block_size": 64, "min_scale": 50},
    ),
    **_quantising(npu_ops.npu_dynamic_quant, (2, 9, 300), *_FORMATS, {"quant_mode": "pertensor"}),
    **_quantising(
        npu_ops.fa_block_quant_preprocess, (1, 130, 2, 72), *_FORMATS, {"layout": "BSND"}
    ),
    **_quantising(npu_ops.per_token_quant, (5, 500), *_RANGES),
    **_quantising(npu_ops.per_token_quant_padding, (5, 500), *_RANGES),
    **_quantising(npu_ops.masked_per_token_quant, (3, 5, 500), {"recv_expert_count": [5, 0, 2]}),
    "block_dequant": _check_dequant,
}
