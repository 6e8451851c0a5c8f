"""Quantisation of bfloat16, against torch.compile of its formula and against a plain copy.

The formulas are spared all care for zeros, NaN and ragged edges.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work, best_times
from npu_ops.ops.quantisation.inputs import Pair

_ROWS, _WIDTH = 4096, 7168
_FP8 = torch.float8_e4m3fn
_CODES = {"fp8": _FP8, "int8": torch.int8}


def block_formula(x: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Pair:
    *leading, m, n = x.shape
    blocks = x.float().reshape(*leading, m // rows, rows, n // columns, columns)
    scale = blocks.abs().amax((-3, -1), keepdim=True) / (127 if dtype == torch.int8 else 448)
    quotient = blocks / scale
    codes = (quotient.round() if dtype == torch.int8 else quotient).to(dtype)
    return codes.reshape(x.shape), scale.squeeze((-3, -1))


def token_formula(x: Tensor) -> Pair:
    blocks = x.float().unflatten(-1, (-1, 128))
    span = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return (blocks * 448 / span).to(_FP8).flatten(-2), (span / 448).squeeze(-1)


def dequant_formula(codes: Tensor, scale: Tensor) -> Tensor:
    return (codes.float().view(*scale.shape, 128) * scale[..., None]).bfloat16().flatten(-2)


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)


def _baselines(
    formula: Callable[..., Any], *arguments: Any, eager: bool = False
) -> dict[str, Work]:
    torch.compiler.reset()  # or it would run out of recompilations, and fall back to eager
    compiled = partial(torch.compile(formula, dynamic=False, fullgraph=True), *arguments)
    compiled()
    return {"torch.compile": compiled} | ({"eager": partial(formula, *arguments)} if eager else {})


def _compare(
    work: str,
    ours: Callable[..., Any],
    baselines: dict[str, Work],
    seconds: float,
    copied: Tensor | None = None,
    takes_out: bool = False,
    target: float | None = 2,
) -> Iterator[Result]:
    ours = partial(ours, backend="cpu")
    variants: dict[str, Work] = {work: ours}
    if takes_out:
        variants[f"{work}, out="] = partial(ours, out=ours())
    # The copy goes to memory that is already mapped.
    copy = {} if copied is None else {"copy": partial(copied.clone().copy_, copied)}
    times = best_times(variants | baselines | copy, seconds)
    for name in variants:
        result = against_fastest(name, times, baselines, target, ours=name)
        if copy:
            result.figures.append(Figure("times_a_copy", times[name] / times["copy"], aim=1.5))
        yield result


def _block_quant(seconds: float) -> Iterator[Result]:
    x = _values(_ROWS, _WIDTH)
    for name, dtype in _CODES.items():
        for rows in (1, 128):
            ours = partial(npu_ops.npu_dynamic_block_quant, x, dst_type=dtype, row_block_size=rows)
            baselines = _baselines(block_formula, x, rows, 128, dtype)
            yield from _compare(f"{name}, 4096 x 7168 in {rows} x 128", ours, baselines, seconds, x)


def _dynamic_quant(seconds: float) -> Iterator[Result]:
    for name, dtype in _CODES.items():
        for rows in (1, 8, _ROWS):
            x, small = _values(rows, _WIDTH), rows < _ROWS
            ours = partial(npu_ops.npu_dynamic_quant, x, dst_type=dtype)
            baselines = _baselines(block_formula, x, 1, _WIDTH, dtype, eager=small)
            yield from _compare(
                f"{name}, {rows} x 7168", ours, baselines, seconds, None if small else x
            )


def _fa_preprocess(seconds: float) -> Iterator[Result]:
    for name, dtype in _CODES.items():
        for layout, shape in (("BSND", (1, 8192, 24, 128)), ("BNSD", (1, 1, _ROWS, _WIDTH))):
            x = _values(*shape)
            ours = partial(npu_ops.fa_block_quant_preprocess, x, dst_type=dtype, layout=layout)
            baselines = _baselines(
                block_formula, x.transpose(1, 2) if layout == "BSND" else x, 128, 128, dtype
            )
            yield from _compare(
                f"{name}, {layout} {list(shape)}", ours, baselines, seconds, x, True
            )


def _per_token(op: Callable[..., Pair], seconds: float) -> Iterator[Result]:
    for rows in (1, 8, _ROWS):
        x, large = _values(rows, _WIDTH), rows == _ROWS
        ours = partial(op, x, fine_grained_range=False)
        baselines = _baselines(token_formula, x, eager=not large)
        yield from _compare(
            f"fp8, {rows} x 7168", ours, baselines, seconds, x if large else None, large
        )


def _masked(seconds: float) -> Iterator[Result]:
    experts, rows = 8, 500
    x = _values(experts, rows, _WIDTH)
    op = partial(npu_ops.masked_per_token_quant, x, fine_grained_range=False, backend="cpu")
    for suffix, out in (("", None), (", out=", op([0] * experts))):
        works = {
            name: partial(op, torch.full((experts,), live), out=out)
            for name, live in (("all", rows), ("tenth", rows // 10), ("none", 0))
        }
        times = best_times(works, seconds)
        # With no rows live, the zero fill is all that is left.
        beyond_zero_fill = times["tenth"] - 0.9 * times["none"]
        figure = Figure("share_of_all_live", beyond_zero_fill / times["all"], 0.2, 0.1)
        work = f"fp8, 8 x 500 x 7168, a tenth live{suffix}"
        yield Result(work, [figure], times["tenth"], "ours, all live", times["all"])


def _dequant(seconds: float) -> Iterator[Result]:
    x = _values(_ROWS, _WIDTH)
    for name, dtype in _CODES.items():
        quantised = npu_ops.npu_dynamic_block_quant(x, dst_type=dtype)
        ours = partial(npu_ops.block_dequant, *quantised, dtype=torch.bfloat16)
        baselines = _baselines(dequant_formula, *quantised)
        yield from _compare(
            f"{name} to bf16, 4096 x 7168", ours, baselines, seconds, x, target=None
        )


SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "npu_dynamic_block_quant": _block_quant,
    "npu_dynamic_quant": _dynamic_quant,
    "fa_block_quant_preprocess": _fa_preprocess,
    "per_token_quant": partial(_per_token, npu_ops.per_token_quant),
    "per_token_quant_padding": partial(_per_token, npu_ops.per_token_quant_padding),
    "masked_per_token_quant": _masked,
    "block_dequant": _dequant,
}
