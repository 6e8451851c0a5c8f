"""The indexer's prolog and the cache writers, against the faster of eager and compiled PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.bench.results import Result, against_fastest
from npu_ops.bench.timing import Work, best_times

_HEADS, _WIDTH, _PAGES, _PAGE_SIZE = 64, 128, 64, 128
_HADAMARD = butterflies(torch.eye(_WIDTH)) * _WIDTH**-0.5
_CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def prolog_inputs(tokens: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, _HEADS, _WIDTH), (tokens, _WIDTH), (tokens, _HEADS), (tokens, 32), (2, _WIDTH)
    query, key, weights, angles, norm = (torch.randn(x, generator=generator) for x in shapes)
    caches = (
        torch.zeros(_PAGES, _PAGE_SIZE, 1, _WIDTH).to(dtype),
        torch.zeros(_PAGES, _PAGE_SIZE, 1),
    )
    projections = query.bfloat16(), key.bfloat16(), weights
    return *projections, angles.cos(), angles.sin(), *norm, *caches, torch.arange(tokens)


def _quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-4) / (
        127 if dtype == torch.int8 else 448
    )
    return ((x / scale).round() if dtype == torch.int8 else x / scale).to(dtype), scale[..., 0]


def _put(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    cache.flatten(0, 2)[slots] = rows


def prolog_formula(
    product: torch.dtype, query: Tensor, key: Tensor, *rest: Tensor
) -> tuple[Tensor, ...]:
    """The Hadamard transform is a matrix product in the dtype `product`."""
    weights, cos, sin, norm_weight, norm_bias, cache, scale_cache, slots = rest
    cos, sin, hadamard = cos[:, None], sin[:, None], _HADAMARD.to(product)

    def encode(x: Tensor) -> tuple[Tensor, Tensor]:
        a, b = x[..., :32], x[..., 32:64]
        parts = a * cos - b * sin, b * cos + a * sin, x[..., 64:]
        return _quantise(
            torch.cat([each.to(product) for each in parts], -1) @ hadamard, cache.dtype
        )

    codes, scales = encode(
        torch.layer_norm(key.float(), [_WIDTH], norm_weight, norm_bias, 1e-6)[:, None]
    )
    _put(cache, slots, codes[:, 0])
    _put(scale_cache, slots, scales[:, 0])
    return *encode(query), weights * (_HEADS * _WIDTH) ** -0.5


def against_formulas(
    work: str,
    op: Callable[..., Any],
    formulas: dict[str, Callable[..., Any]],
    arguments: tuple[Any, ...],
    target: float | None,
    seconds: float,
) -> Result:
    torch.compiler.reset()
    baselines: dict[str, Work] = {}
    for name, formula in formulas.items():
        baselines[f"eager{name}"] = partial(formula, *arguments)
        baselines[f"torch.compile{name}"] = partial(
            torch.compile(formula, dynamic=False), *arguments
        )
    times = best_times({"ours": partial(op, *arguments, backend="cpu")} | baselines, seconds)
    return against_fastest(work, times, baselines, target)


def prolog_suite(seconds: float) -> Iterator[Result]:
    products = {", bfloat16": torch.bfloat16, ", float32": torch.float32}
    formulas: dict[str, Callable[..., Any]] = {
        name: partial(prolog_formula, dtype) for name, dtype in products.items()
    }
    for name, dtype in _CODES.items():
        for tokens in (1, 4096):
            inputs = prolog_inputs(tokens, dtype)
            yield against_formulas(
                f"{name}, T = {tokens}", npu_ops.indexer_prolog, formulas, inputs, 2, seconds
            )


def write_suite(seconds: float) -> Iterator[Result]:
    def formula(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        cache.flatten(0, 1).index_copy_(0, slots, rows)

    cache = torch.zeros(_PAGES, _PAGE_SIZE, 1, 576, dtype=torch.bfloat16)
    for tokens in (1, 4096):
        inputs = cache, torch.arange(tokens), torch.randn(tokens, 1, 576).bfloat16()
        yield against_formulas(
            f"T = {tokens}", npu_ops.write_cache, {"": formula}, inputs, None, seconds
        )


def quantising_suite(seconds: float) -> Iterator[Result]:
    def formula(cache: Tensor, scale_cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        codes, scales = _quantise(rows.view(-1, 4, 128), cache.dtype)
        _put(cache, slots, codes.flatten(1))
        _put(scale_cache, slots, scales)

    slots = _PAGES, _PAGE_SIZE, 1
    caches = torch.zeros(*slots, 512).to(torch.float8_e4m3fn), torch.zeros(*slots, 4)
    for tokens in (1, 4096):
        inputs = *caches, torch.arange(tokens), torch.randn(tokens, 1, 512).bfloat16()
        op = npu_ops.write_quantised_cache
        yield against_formulas(f"fp8, T = {tokens}", op, {"": formula}, inputs, None, seconds)


def packed_formula(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Writes DeepSeek-V4's 640-byte rows."""
    groups = rows[:, 0, :448].float().view(-1, 7, 64)
    powers = (groups.abs().amax(-1, True).clamp(min=1e-4) / 448).log2().ceil()
    values = (groups * (-powers).exp2()).to(torch.float8_e4m3fn).flatten(1)
    parts = (
        rows[:, 0, 448:].view(torch.uint8),
        values.view(torch.uint8),
        (powers[..., 0] + 127).byte(),
    )
    _put(cache[..., :583], slots, torch.cat(parts, 1))


def packed_suite(seconds: float) -> Iterator[Result]:
    cache = torch.zeros(_PAGES, _PAGE_SIZE, 1, 640, dtype=torch.uint8)
    ours = partial(npu_ops.write_packed_cache, npu_ops.packed_views(cache, "ascend_v4"))
    formulas: dict[str, Callable[..., Any]] = {"": partial(packed_formula, cache)}
    for tokens in (1, 4096):
        inputs = torch.arange(tokens), torch.randn(tokens, 1, 512).bfloat16()
        work = f"640-byte rows, T = {tokens}"
        yield against_formulas(work, ours, formulas, inputs, None, seconds)


def slots_suite(seconds: float) -> Iterator[Result]:
    def formula(indices: Tensor, table: Tensor, size: int) -> Tensor:
        pages = table.gather(1, indices.flatten(1).clamp(min=0) // size).view_as(indices)
        return (pages.long() * size + indices % size).where(indices >= 0, -1)

    for requests in (1, 64):
        indices = torch.randint(-1, 131072, (requests, 1, 1, 2048), dtype=torch.int32)
        inputs = indices, torch.randint(1 << 20, (requests, 1024), dtype=torch.int32), _PAGE_SIZE
        op = npu_ops.positions_to_slots
        yield against_formulas(f"{requests} x 2048", op, {"": formula}, inputs, None, seconds)


SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "positions_to_slots": slots_suite,
    "write_cache": write_suite,
    "write_quantised_cache": quantising_suite,
    "write_packed_cache": packed_suite,
    "indexer_prolog": prolog_suite,
}
