"""Writes rows into a paged cache, as they are or quantised."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Written
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops._core.outputs import check_no_repeats, clone_if_aliased, overlap
from npu_ops.formats.keys import FLOAT_DTYPES, QUANTISED_DTYPES
from npu_ops.ops.attention.inputs import check_groups
from npu_ops.ops.kv_cache.calls import WriteCall
from npu_ops.ops.kv_cache.packed_rows import with_groups


def as_scale_cache(name: str, scales: Tensor, cache: Tensor) -> Tensor:
    """Return it with an axis of groups."""
    grouped = with_groups(name, scales, cache)
    checks.check_kind(name, grouped, FLOAT_DTYPES, cache.device)
    check_groups(name, grouped.shape[-1], cache.shape[-1])
    check_no_repeats(name, grouped)
    if overlap(cache, grouped):
        checks.refuse(name, "memory of its own", "part of the cache of codes")
    return grouped


def _check_slots(cache: Tensor, slots: Tensor) -> tuple[int, ...]:
    """Return the shape of the rows."""
    checks.check_rank("slots", slots, 1, "[T]")
    checks.check_kind("slots", slots, checks.INDEX_DTYPES, cache.device)
    check_no_repeats("cache", cache)
    return slots.shape[0], *cache.shape[2:]


def _prepare_write(args: Arguments, outputs: Outputs) -> WriteCall:
    cache = args.cache
    checks.check_least_rank("cache", cache, 2, "[pages, page_size, ...]")
    checks.check_kind("cache", cache, checks.STORED_DTYPES, cache.device)
    shape = _check_slots(cache, args.slots)
    checks.check_tensor("rows", args.rows, shape, (cache.dtype,), cache.device)
    slots, rows = clone_if_aliased([cache], args.slots, args.rows)
    return WriteCall(cache, slots, rows)


def _prepare_quantising(args: Arguments, outputs: Outputs) -> WriteCall:
    cache = args.cache
    checks.check_least_rank("cache", cache, 3, "[pages, page_size, ..., D]")
    checks.check_kind("cache", cache, QUANTISED_DTYPES, cache.device)
    checks.check_size("cache", cache.shape[2:].numel(), 1, checks.INT32_MAX, "items a row")
    scales = as_scale_cache("scale_cache", args.scale_cache, cache)
    shape = _check_slots(cache, args.slots)
    checks.check_tensor("rows", args.rows, shape, FLOAT_DTYPES, cache.device)
    slots, rows = clone_if_aliased([cache, scales], args.slots, args.rows)
    return WriteCall(cache, slots, rows, scales, args.use_ue8m0)


@op(_prepare_write)
def write_cache(
    cache: Written, slots: Integers, rows: Tensor, *, backend: str | None = None
) -> Tensor:
    """Put each row at its slot, in place, and return `cache`.

    Args:
        cache: [pages, page_size, ...], with any strides.
        slots: [T]: page * page_size + offset. -1 is skipped. Which row a repeated slot gets
            is not defined.
        rows: [T, ...], in the cache's dtype.
        backend: Forces a back end.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@op(_prepare_quantising)
def write_quantised_cache(
    cache: Written,
    scale_cache: Written,
    slots: Integers,
    rows: Tensor,
    *,
    use_ue8m0: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Quantise each row and put it at its slot, as `write_cache` does.

    For each group of channels, scale = max(amax, 1e-4) / QMAX and q = round(x / scale).

    Args:
        cache: [pages, page_size, ..., D] in int8 or float8_e4m3fn.
        scale_cache: The cache's shape with D replaced by the number of equal groups, or left out
            for one group.
        slots: As for `write_cache`.
        rows: [T, ..., D] in bfloat16, float16 or float32.
        use_ue8m0: Rounds each scale up to a power of two.
        backend: Forces a back end.
    """


PAGES, PAGE_SIZE, SLOTS = 5, 64, (70, -1, 0, 319, 3)  # of the samples' caches


def empty_cache(width: int, dtype: torch.dtype, groups: int) -> tuple[Tensor, Tensor | None]:
    scales = torch.zeros(PAGES, PAGE_SIZE, 1, groups) if dtype in QUANTISED_DTYPES else None
    return torch.zeros(PAGES, PAGE_SIZE, 1, width, dtype=dtype), scales


@samples(write_cache)
def _write_samples(sampler: Sampler) -> Iterator[Sample]:
    for dtype in (torch.bfloat16, torch.float32, torch.int8):
        cache, _ = empty_cache(width := sampler.size(70), dtype, 1)
        rows = (sampler.normal(5, 1, width) * 9).to(dtype)
        yield {"cache": cache, "slots": torch.tensor(SLOTS), "rows": rows}


@samples(write_quantised_cache)
def _quantising_samples(sampler: Sampler) -> Iterator[Sample]:
    for dtype in QUANTISED_DTYPES:
        for typical_width, use_ue8m0 in ((512, False), (148, True)):
            cache, scales = empty_cache(width := sampler.size(typical_width, multiple=4), dtype, 4)
            rows = sampler.normal(5, 1, width, dtype=sampler.pick(*reversed(FLOAT_DTYPES)))
            written = {"cache": cache, "scale_cache": scales, "slots": torch.tensor(SLOTS)}
            yield written | {"rows": rows, "use_ue8m0": use_ue8m0}
