"""Attention over one whole sequence of an encoded cache: the op behind KVCache.attend."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Finite, one_of
from npu_ops._core.checks import MAX_WIDTH
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.formats import keys
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.ops.attention.calls import AttendCall
from npu_ops.ops.kv_cache.codec import kv_encode

_Mode = Annotated[str, one_of(keys.MODES)]


def _prepare(args: Arguments, outputs: Outputs) -> AttendCall:
    query, device = args.query, args.keys.device
    checks.check_rank("query", query, 3, "[n, query heads, head_dim]")
    checks.check_kind("query", query, FLOAT_DTYPES, device)
    checks.check_size("query", query.shape[2], 1, MAX_WIDTH, "channels")
    checks.check_rank("keys", args.keys, 4, "[pages, page_size, heads, row]")
    _, page_size, heads = rows = args.keys.shape[:3]
    checks.check_size("keys", page_size, 1, checks.INT32_MAX, "tokens a page")
    if heads == 0 or query.shape[1] == 0 or query.shape[1] % heads:
        checks.refuse("query", f"a multiple of the cache's {heads} heads", query.shape[1])
    for name, mode in (("keys", args.key_mode), ("values", args.value_mode)):
        pages = vars(args)[name]
        items = keys.of_mode(mode, query.dtype).row_items(query.shape[2])
        dtypes = FLOAT_DTYPES if mode == "none" else (torch.uint8,)
        checks.check_tensor(name, pages, (*rows, items), dtypes, device)
        if items > 1 and pages.stride(3) != 1:
            checks.refuse(name, "contiguous rows", f"strides {list(pages.stride())}")
    checks.check_rank("block_table", args.block_table, 1, "[entries]")
    checks.check_kind("block_table", args.block_table, checks.INDEX_DTYPES, device)
    checks.check_tensor("length", args.length, (1,), checks.INDEX_DTYPES, device)
    out = outputs.allocate("out", query.shape, query.dtype)
    return AttendCall(out=out, **{x: vars(args)[x] for x in AttendCall._fields if x != "out"})


@op(_prepare)
def kv_attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    key_mode: _Mode,
    value_mode: _Mode,
    block_table: Tensor,
    length: Tensor,
    scale: Finite,
    causal: bool,
    backend: str | None = None,
) -> Tensor:
    """Attend from the last tokens' queries [n, heads, width] to the first `length` cached ones."""


@samples(kv_attend, tolerance=1e-4)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    for mode in keys.MODES:
        for queries, typical_width in ((1, 128), (2, 37), (20, 64)):
            width, dtype = sampler.size(typical_width), sampler.pick(*FLOAT_DTYPES)
            rows = sampler.normal(2 * 3 * 128, 2, width, dtype=dtype)
            rows = rows if mode == "none" else kv_encode(rows, mode, "rows", "reference")
            sample: Sample = dict(zip(("keys", "values"), rows.view(2, 3, 128, 2, -1), strict=True))
            sample |= {"key_mode": mode, "value_mode": mode, "block_table": torch.tensor([2, 0, 1])}
            sample |= {"length": torch.tensor(sampler.lengths(300, most=384)), "causal": True}
            yield sample | {"query": sampler.normal(queries, 8, width, dtype=dtype), "scale": 0.1}
