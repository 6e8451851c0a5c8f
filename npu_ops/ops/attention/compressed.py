"""DeepSeek-V4's attention: one softmax over a sliding window and a compressed cache."""

from collections.abc import Iterator
from typing import Annotated, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from npu_ops._core import checks
from npu_ops._core.annotations import Converter, Finite, Ratio
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Out, Outputs, Sample, Sampler, op, samples
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.layout import Layout, to_canonical
from npu_ops.ops.attention.calls import CompressedCall
from npu_ops.ops.attention.sources import check_sources
from npu_ops.ops.kv_cache.packed_rows import in_parts
from npu_ops.ops.kv_cache.packed_views import PackedViews
from npu_ops.ops.kv_cache.slots import selection
from npu_ops.ops.kv_cache.write import PAGE_SIZE, PAGES
from npu_ops.ops.kv_cache.write_packed import empty_packed_cache

_Window = Annotated[Tensor | PackedViews, in_parts("window")]
_Compressed = Annotated[Tensor | PackedViews | None, in_parts("compressed")]


def _prepare(args: Arguments, outputs: Outputs) -> CompressedCall:
    query, layout = args.query, args.layout
    window, compressed = check_sources(args)
    heads = query.shape[layout.index("N")]
    checks.check_tensor("sinks", args.sinks, (heads,), checks.WIDE_FLOAT_DTYPES, query.device)
    out = outputs.allocate("out", query.shape, query.dtype)
    lse = outputs.allocate("lse", query.shape[:-1], torch.float32) if args.return_lse else None
    query, out, lse = (
        to_canonical(query, layout),
        to_canonical(out, layout),
        to_canonical(lse, layout),
    )
    return CompressedCall(query, window, compressed, args.sinks, args.scale, out, lse, layout)


class _Options(TypedDict, total=False):
    """The other keywords, for the overloads."""

    compressed: _Compressed
    indices: Integers | None
    compress_ratio: int
    window_size: int
    window_indices: Integers | None
    window_table: Integers | None
    block_table: Integers | None
    query_lens: Integers | None
    key_lens: Integers | None
    layout: Layout
    causal: bool
    sinks: Tensor | None
    out: Tensor | None
    backend: str | None


@overload
def compressed_attention(
    query: Tensor,
    window: _Window,
    scale: Finite,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def compressed_attention(
    query: Tensor,
    window: _Window,
    scale: Finite,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def compressed_attention(
    query: Tensor, window: _Window, scale: Finite, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
@op(_prepare, out=Out(("out", "lse?"), flag="return_lse", second_shape=lambda out: out.shape[:-1]))
def compressed_attention(
    query: Tensor,
    window: _Window,
    scale: Finite,
    *,
    compressed: _Compressed = None,
    indices: Integers | None = None,
    compress_ratio: Ratio = 1,
    window_size: Annotated[int, Converter("int", checks.as_size)] = 128,
    window_indices: Integers | None = None,
    window_table: Integers | None = None,
    block_table: Integers | None = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    layout: Layout = "BSND",
    causal: bool = True,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to the latest tokens and to compressed entries, as DeepSeek-V4 does.

    out = softmax(scale * query . row) @ row, over the rows of both caches. All heads share each
    row, which is both the key and the value.

    Args:
        query: [B, S, N, D], [B, N, S, D] or [T, N, D], in bfloat16, float16 or float32.
        window: One row for each token, the queries' own included. It is [pages, page_size, 1, D]
            with a `window_table`, and otherwise laid out as the query. Give a quantised cache as
            `PackedViews`, whose values and rope together have D channels.
        scale: The softmax scale.
        compressed: One entry for every `compress_ratio` tokens, in the window's format. It is paged
            if there is a `block_table`.
        indices: The entries to attend to, as `lightning_indexer` returns them. -1 is skipped, and
            so is an entry that `causal` hides. None takes every entry that the query sees.
        compress_ratio: The query at position t sees the first (t + 1) // r entries.
        window_size: The query at position t sees the tokens from t - window_size + 1 to t.
        window_indices: Tokens to attend to in place of that window, in the form of `indices`.
        window_table: [B, pages], by position // page_size. An entry for a page that lies before
            every query's window is never read, so that page may be freed.
        block_table: [B, pages], for `compressed`.
        query_lens, key_lens, layout, causal: As for `lightning_indexer`. `key_lens` counts tokens.
        sinks, return_lse, out, backend: As for `sparse_attention`.

    Returns:
        The query's shape and dtype. A query with no row gives 0, with lse -inf.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


def _random_rows(sampler: Sampler, format: str | None, width: int) -> Tensor | PackedViews:
    rows = sampler.normal(PAGES, PAGE_SIZE, 1, width, dtype=torch.bfloat16)
    if format is None:
        return rows
    values, scales, rope = cache = empty_packed_cache(format)
    assert rope is not None
    values.copy_(rows[..., : values.shape[-1]] * 24)
    scales.copy_(sampler.normal(*scales.shape).sign().exp2() / 32)
    rope.copy_(rows[..., values.shape[-1] :])
    return cache


@samples(compressed_attention, tolerance=1e-4)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    """V4's layers that select entries, that take all, and that have none; and an odd shape."""
    for format, ratio in ((None, 4), ("flashmla_v4", 4), ("ascend_v4", 128), (None, None)):
        sample, heads = selection(sampler, 1), sampler.size(64, most=17)
        sample["key_lens"] = sample["key_lens"] + 1
        sample["window_table"] = torch.tensor([[-1, 0, 4, 1], [3, -1, -1, -1], [2, -1, -1, -1]])
        indices, table = sample.pop("indices"), sample.pop("block_table")
        if ratio is not None:
            sample |= {"compressed": _random_rows(sampler, format, 512), "block_table": table}
            sample |= {"compress_ratio": ratio, "indices": indices // 4 if ratio == 4 else None}
        sample |= {"query": sampler.normal(3, 2, heads, 512, dtype=torch.bfloat16), "scale": 0.04}
        yield sample | {
            "window": _random_rows(sampler, format, 512),
            "sinks": sampler.normal(heads),
        }
    width, dtype = sampler.size(38), sampler.pick(*FLOAT_DTYPES)
    query, window, compressed = (
        sampler.normal(2, heads, tokens, width, dtype=dtype)
        for heads, tokens in ((sampler.pick(6, 18), 3), (1, 70), (1, 9))
    )
    sample = {"query": query, "window": window, "compressed": compressed, "scale": 0.2}
    sample |= {"layout": "BNSD", "return_lse": True, "window_size": sampler.size(5)}
    yield sample | {"window_indices": torch.arange(-1, 65).view(2, 1, 3, 11), "causal": False}
    yield sample | {"key_lens": torch.tensor([70, 2]), "compress_ratio": 8}
