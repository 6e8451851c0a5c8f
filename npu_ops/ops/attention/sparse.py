"""Attention over the keys that an indexer selected."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from npu_ops._core import checks
from npu_ops._core.annotations import Converter, Finite, one_of
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Out, Outputs, Sample, Sampler, op, samples
from npu_ops.formats.keys import FLOAT_DTYPES, QUANTISED_DTYPES
from npu_ops.layout import Layout, to_canonical
from npu_ops.ops.attention.calls import SparseCall
from npu_ops.ops.attention.inputs import check_and_convert
from npu_ops.ops.kv_cache.packed_views import packed_views
from npu_ops.ops.kv_cache.slots import selection
from npu_ops.ops.kv_cache.write import PAGE_SIZE, PAGES


def _as_value_scale(
    name: str, scale: object, value: Tensor, key: Tensor, key_scale: Tensor | None
) -> Tensor | None:
    return key_scale if value is key and scale is None else checks.as_optional_tensor(name, scale)


_ValueScale = Annotated[
    Tensor | None, Converter("Tensor?", _as_value_scale, reads=("value", "key", "key_scale"))
]


def _prepare(args: Arguments, outputs: Outputs) -> SparseCall:
    call, rows = check_and_convert(args), tuple(args.query.shape[:-1])
    out = outputs.allocate("out", (*rows, call.value.shape[3]), args.query.dtype)
    lse = outputs.allocate("lse", rows, torch.float32) if args.return_lse else None
    return call._replace(out=to_canonical(out, args.layout), lse=to_canonical(lse, args.layout))


class _Options(TypedDict, total=False):
    """The other keywords, for the overloads."""

    query_rope: Tensor | None
    key_rope: Tensor | None
    key_scale: Tensor | None
    value_scale: _ValueScale
    query_lens: Integers | None
    key_lens: Integers | None
    block_table: Integers | None
    layout: Layout
    causal: bool
    sinks: Tensor | None
    out: Tensor | None
    backend: str | None
    rounding: str


@overload
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: Finite,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: Finite,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: Finite,
    *,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
@op(_prepare, out=Out(("out", "lse?"), flag="return_lse", second_shape=lambda out: out.shape[:-1]))
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: Finite,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: _ValueScale = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    block_table: Integers | None = None,
    layout: Layout = "BSND",
    causal: bool = True,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    rounding: Annotated[str, one_of(("fp32", "fast"))] = "fp32",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to the selected keys only.

    out = softmax(scale * (query . key + query_rope . key_rope)) @ value

    Args:
        query: [B, S, N, D], [B, N, S, D] or [T, N, D], in bfloat16, float16 or float32.
        key, value: [pages, page_size, H, D] with a `block_table`; otherwise laid out as the query.
            Floats, or values quantised to int8 or float8_e4m3fn. Neighbouring query heads share one
            of the H heads. `value` has a width of its own, and may be `key` or a view of it.
        indices: The query's shape with H heads and D = k: positions in the request. -1 is skipped,
            and so is a position that `causal` hides. A repeated position counts twice.
        scale: The softmax scale.
        query_rope, key_rope: A second part of each, in floats.
        key_scale, value_scale: For quantised values: their tensor's shape, with D replaced by the
            number of equal groups of channels. If `value` is `key`, `key_scale` serves both.
        query_lens, key_lens, block_table, layout, causal: As for `lightning_indexer`.
        sinks: [N]: for each head, a logit that joins the softmax and has no value.
        return_lse: Also return the natural log of the softmax's denominator, without the sink, as
            float32 in the query's shape without D.
        out: Receives the result.
        backend: Forces a back end.
        rounding: "fp32", or "fast", which allows a back end to multiply int8 rows in 8 bits.

    Returns:
        The query's shape and dtype, with `value`'s width. A row with no key is 0, with lse -inf.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@samples(sparse_attention, tolerance=1e-4)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    """Absorbed MLA on plain and on packed rows, and grouped heads of odd widths."""
    for dtype in (torch.bfloat16, *QUANTISED_DTYPES):
        sample, normal = selection(sampler, 1), partial(sampler.normal, dtype=torch.bfloat16)
        query, rows = normal(3, 2, sampler.size(16, most=17), 576), normal(PAGES, PAGE_SIZE, 1, 576)
        key, scales, rope = rows[..., :512], None, rows[..., 512:]
        if dtype in QUANTISED_DTYPES:
            cache = rows.new_empty(PAGES, PAGE_SIZE, 1, 656, dtype=dtype)
            values = key * 20, normal(PAGES, PAGE_SIZE, 1, 4).abs() / 20, rope
            parts: Any = zip(packed_views(cache, "ascend_mla"), values, strict=True)
            key, scales, rope = (view.copy_(part) for view, part in parts)
        sample |= {"query": query[..., :512], "query_rope": query[..., 512:], "scale": 0.05}
        yield sample | {"key": key, "value": key, "key_rope": rope, "key_scale": scales}
    for stored in (None, sampler.pick(*QUANTISED_DTYPES)):
        sample = selection(sampler, 2)
        dtype = sampler.pick(*FLOAT_DTYPES)
        heads = sampler.pick(6, 18)
        widths = {"key": sampler.size(38, multiple=2), "value": sampler.size(24, multiple=2)}
        for name, width in widths.items():
            sample[name] = sampler.normal(PAGES, PAGE_SIZE, 2, width, dtype=stored or dtype)
            if stored is not None:
                sample[f"{name}_scale"] = sampler.normal(PAGES, PAGE_SIZE, 2, 2).abs()
        sample |= {"query": sampler.normal(3, 2, heads, widths["key"], dtype=dtype), "scale": 0.2}
        yield sample | {"sinks": sampler.normal(heads), "return_lse": True}
