"""Writes whole rows into a cache of any packed format, and quantises to MXFP4 that way."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops._core.outputs import clone_if_aliased
from npu_ops.formats import mxfp4, packed
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.ops.kv_cache.calls import PackedWriteCall
from npu_ops.ops.kv_cache.packed_rows import WrittenCache, check_written_cache
from npu_ops.ops.kv_cache.packed_views import PackedViews, packed_views
from npu_ops.ops.kv_cache.write import PAGE_SIZE, PAGES, SLOTS


def _prepare(args: Arguments, outputs: Outputs) -> PackedWriteCall:
    device = checks.as_tensor("cache", args.cache).device
    cache = check_written_cache(args, device)
    checks.check_rank("slots", args.slots, 1, "[T]")
    checks.check_kind("slots", args.slots, checks.INDEX_DTYPES, device)
    shape = args.slots.shape[0], cache.values.shape[2], cache.width
    checks.check_tensor("rows", args.rows, shape, FLOAT_DTYPES, device)
    slots, rows = clone_if_aliased(cache, args.slots, args.rows)
    return PackedWriteCall(cache, slots, rows, args.use_ue8m0 or cache.needs_powers_of_two)


@op(_prepare)
def write_packed_cache(
    cache: WrittenCache,
    slots: Integers,
    rows: Tensor,
    *,
    use_ue8m0: bool = False,
    backend: str | None = None,
) -> None:
    """Convert each row to the cache's format, and put all its parts at its slot.

    8-bit values follow the rule of `write_quantised_cache`. MXFP4 follows that of `mxfp4_quant`.

    Args:
        cache: `PackedViews`, or a tensor of floats [pages, page_size, H, D].
        slots: As for `write_cache`.
        rows: [T, H, D] in bfloat16, float16 or float32. The last channels go to `cache.rope`.
        use_ue8m0: Rounds each scale up to a power of two, as float8_e8m0fnu scales always are.
        backend: Forces a back end.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


def mxfp4_quant(x: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Quantise to MXFP4, as the indexer takes its queries and keys.

    Each 32 channels share the least power of two that is at least amax / 6 and 2 ** -126. Values
    round to the nearest, with ties to even. Infinities saturate, and NaN becomes 0.

    Args:
        x: [..., D] in bfloat16, float16 or float32, where D is a multiple of 32.
        backend: Forces a back end.

    Returns:
        uint8 [..., D / 2], with each even channel in a byte's low four bits; and the scales, as
        float8_e8m0fnu [..., D / 32].

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    checks.check_least_rank("x", checks.as_tensor("x", x), 1, "[..., D]")
    checks.check_kind("x", x, FLOAT_DTYPES, x.device)
    *leading, width = x.shape
    if not 0 < width <= checks.MAX_WIDTH or width % mxfp4.GROUP:
        checks.refuse("x", f"a multiple of {mxfp4.GROUP} channels, up to {checks.MAX_WIDTH}", width)
    rows = x.reshape(-1, leading[-1] if leading and leading[-1] else 1, width)
    tokens, heads, _ = rows.shape
    values = x.new_empty(1, tokens, heads, width // 2, dtype=torch.uint8)
    scales = x.new_empty(1, tokens, heads, width // mxfp4.GROUP, dtype=torch.float8_e8m0fnu)
    slots = torch.arange(tokens, device=x.device)
    write_packed_cache(PackedViews(values, scales, None), slots, rows, backend=backend)
    return values.view(*leading, width // 2), scales.view(*leading, width // mxfp4.GROUP)


def empty_packed_cache(format: str, pages: int = PAGES, page_size: int = PAGE_SIZE) -> PackedViews:
    shape = pages, page_size, 1, packed.FORMATS[format].row_bytes
    return packed_views(torch.zeros(shape, dtype=torch.uint8), format)


@samples(write_packed_cache)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    """V4's three formats, and then parts of odd widths in tensors of their own."""
    slots = {"slots": torch.tensor(SLOTS)}
    for format, width in (("flashmla_v4", 512), ("ascend_v4", 512), ("mxfp4_index", 128)):
        rows = sampler.normal(5, 1, width, dtype=sampler.pick(*reversed(FLOAT_DTYPES)))
        yield slots | {"cache": empty_packed_cache(format), "rows": rows}
    width, leading = sampler.size(38, multiple=2), (PAGES, PAGE_SIZE, 2)
    values, rope = torch.zeros(*leading, width, dtype=torch.int8), torch.zeros(*leading, 6).half()
    yield slots | {"cache": rope.clone(), "rows": sampler.normal(5, 2, 6)}
    cache = PackedViews(values, torch.zeros(*leading, 2), rope)
    yield slots | {"cache": cache, "rows": sampler.normal(5, 2, width + 6), "use_ue8m0": True}
