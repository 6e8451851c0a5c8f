"""Absorbed MLA over selected rows, against the fastest gather, matmul and softmax in PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import npu_ops
from npu_ops.bench.results import Figure, Result, on_two_threads
from npu_ops.bench.timing import Work, best_times, time_once

LATENT, ROPE, PAGE_SIZE, SCALE = 512, 64, 128, 0.1352
_TOKENS, _K = 131072, 2048
_SELECTIONS = 32  # calls take turns among them, so that the rows come from memory, as in a model
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()

Attend = Callable[[Tensor, Tensor], Tensor]  # (query [heads, 576], positions [k]) -> [heads, 512]


class LatentPages(NamedTuple):
    rows: Tensor  # [pages, page_size, 1, 576] in bfloat16, or 656 packed bytes
    table: Tensor  # [1, pages]


def latent_pages(tokens: int, dtype: torch.dtype) -> LatentPages:
    generator, pages = torch.Generator().manual_seed(0), tokens // PAGE_SIZE
    rows = torch.randn(PAGE_SIZE, 1, LATENT + ROPE, generator=generator).bfloat16()
    if dtype != torch.bfloat16:
        packed, slots = torch.empty(1, PAGE_SIZE, 1, 656, dtype=dtype), torch.arange(PAGE_SIZE)
        values, scales, rope = npu_ops.packed_views(packed, "flashmla")
        assert rope is not None
        npu_ops.write_quantised_cache(values, scales, slots, rows[..., :LATENT])
        npu_ops.write_cache(rope, slots, rows[..., LATENT:])
        rows = packed[0]
    table = torch.randperm(pages, generator=generator, dtype=torch.int32)[None]
    return LatentPages(rows.repeat(pages, 1, 1, 1), table)


def ours(cache: LatentPages, rounding: str = "fp32") -> Attend:
    if cache.rows.dtype == torch.bfloat16:
        key, scales, rope = cache.rows[..., :LATENT], None, cache.rows[..., LATENT:]
    else:
        key, scales, rope = npu_ops.packed_views(cache.rows, "flashmla")  # type: ignore[assignment]
    length = torch.tensor([cache.table.numel() * PAGE_SIZE])
    paged: dict[str, Any] = {
        "key_rope": rope,
        "key_scale": scales,
        "block_table": cache.table,
        "key_lens": length,
        "rounding": rounding,
    }

    def attend(query: Tensor, positions: Tensor) -> Tensor:
        latent, rope = query[None, None].split([LATENT, ROPE], -1)
        indices = positions.view(1, 1, 1, -1)
        out: Tensor = npu_ops.sparse_attention(
            latent, key, key, indices, SCALE, query_rope=rope, **paged, backend="cpu"
        )
        return out[0, 0]

    return attend


def baselines(cache: LatentPages) -> dict[str, Attend]:
    """They skip checks, -1 and the causal mask."""
    packed = cache.rows.dtype != torch.bfloat16
    flat = (cache.rows.view(torch.uint8) if packed else cache.rows).flatten(0, 2)

    def gather(positions: Tensor, dtype: torch.dtype, by_table: bool) -> Tensor:
        pages = cache.table[0].index_select(0, positions // PAGE_SIZE)
        rows = flat.index_select(0, pages * PAGE_SIZE + positions % PAGE_SIZE)
        if not packed:
            return rows.to(dtype)
        keys, codes = torch.empty(len(rows), LATENT + ROPE, dtype=dtype), rows[:, :LATENT]
        if by_table:
            values = FP8_VALUES.to(dtype).index_select(0, codes.int().view(-1))
        else:
            values = codes.view(cache.rows.dtype).to(dtype)
        scales = rows[:, LATENT : LATENT + 16].view(torch.float32).to(dtype)
        torch.mul(values.view(-1, 4, 128), scales[..., None], out=keys[:, :LATENT].view(-1, 4, 128))
        keys[:, LATENT:] = rows[:, LATENT + 16 :].view(torch.bfloat16)
        return keys

    def attend(form: str, dtype: torch.dtype, by_table: bool, query: Tensor, at: Tensor) -> Tensor:
        query, keys = query.to(dtype), gather(at, dtype, by_table)
        if form == "sdpa":
            wide = keys[None, None]
            return scaled_dot_product_attention(query[None, None], wide, wide, scale=SCALE)[
                0, 0, :, :LATENT
            ]
        logits = query @ keys.T if form == "matmuls" else (keys @ query.T).T
        return (logits * SCALE).softmax(-1) @ keys[:, :LATENT]

    return {
        f"{str(dtype).removeprefix('torch.')} {form}{', fp8 by table' * by_table}": partial(
            attend, form, dtype, by_table
        )
        for form in ("matmuls", "matmuls, keys first", "sdpa")
        for dtype in (torch.bfloat16, torch.float32)
        for by_table in {False, cache.rows.dtype == torch.float8_e4m3fn}
    }


def _matmul() -> tuple[Work, int]:
    """Return a large product in PyTorch's faster dtype, and its floating-point operations."""
    small = [torch.ones(256, 256, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    times = best_times({x.dtype: partial(torch.mm, x, x) for x in small}, 0)
    a, b, out = torch.randn(3, 2048, 2048).to(min(times, key=times.__getitem__))
    return partial(torch.mm, a, b.T, out=out), 2 * 2048**3


def _turns(heads: int) -> Callable[[Attend], Work]:
    generator = torch.Generator().manual_seed(heads)
    query = torch.randn(heads, LATENT + ROPE, generator=generator).bfloat16()
    selections = cycle(
        [torch.randperm(_TOKENS, generator=generator)[:_K].int() for _ in range(_SELECTIONS)]
    )

    def in_turn(attend: Attend) -> Work:
        return lambda: attend(query, next(selections))

    return in_turn


def _two_threads(cache: LatentPages, seconds: float) -> Result:
    return on_two_threads("128 heads, bfloat16 rows", _turns(128)(ours(cache)), seconds)


def _compare(
    cache: LatentPages, heads: int, target: float, seconds: float, rounding: str = "fp32"
) -> Result:
    of_matmul = heads == 128 and cache.rows.dtype == torch.bfloat16
    in_turn = _turns(heads)
    others = {name: in_turn(baseline) for name, baseline in baselines(cache).items()}
    finalists = sorted(others, key=lambda name: min(time_once(others[name]) for _ in range(3)))[:3]
    works = {"ours": in_turn(ours(cache, rounding))} | {name: others[name] for name in finalists}
    if of_matmul:
        works["matmul"], operations = _matmul()
    times = best_times(works, seconds)
    baseline = min(finalists, key=times.__getitem__)
    figures = [Figure("speedup", times[baseline] / times["ours"], target)]
    if of_matmul:
        rate = 2 * heads * _K * (2 * LATENT + ROPE) / times["ours"]
        figures.append(Figure("share_of_limit", rate * times["matmul"] / operations, 0.75, 0.9))
    rows = (
        "bfloat16"
        if cache.rows.dtype == torch.bfloat16
        else f"656-byte {str(cache.rows.dtype).removeprefix('torch.')}"
    )
    work = f"{heads} heads, {rows} rows{', fast' * (rounding == 'fast')}"
    return Result(work, figures, times["ours"], baseline, times[baseline])


def attention_suite(seconds: float) -> Iterator[Result]:
    cache = latent_pages(_TOKENS, torch.bfloat16)
    yield _compare(cache, 128, 1.25, seconds)
    yield _compare(cache, 16, 1.6, seconds)
    yield _two_threads(cache, seconds)
    for dtype in (torch.float8_e4m3fn, torch.int8):
        cache = latent_pages(_TOKENS, dtype)
        yield from (_compare(cache, heads, 1.8, seconds) for heads in (128, 16))
    yield _compare(cache, 128, 2, seconds, "fast")
