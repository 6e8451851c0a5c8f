"""write_cache and write_quantised_cache."""

from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.formats.keys import DTYPES as FLOATS
from npu_ops.ops.attention.calls import WriteCall
from npu_ops.ops.attention.inputs import CODES, check_groups


def write_cache(
    cache: Tensor, slots: Integers, rows: Tensor, *, backend: str | None = None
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
    _write_op(
        checks.as_tensor("cache", cache),
        checks.as_tensor("slots", checks.as_integers("slots", slots, cache)),
        checks.as_tensor("rows", rows),
        dispatch.as_backend_name(backend),
    )
    return cache


def write_quantised_cache(
    cache: Tensor,
    scale_cache: Tensor,
    slots: Integers,
    rows: Tensor,
    *,
    use_ue8m0: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Quantise each row and put it at its slot, as `write_cache` does.

    For each group of channels, scale = max(amax, 1e-4) / QMAX and code = round(x / scale).

    Args:
        cache: [pages, page_size, ..., D] in int8 or float8_e4m3fn.
        scale_cache: The cache's shape with D replaced by the number of equal groups, or left out
            for one group.
        slots: As for `write_cache`.
        rows: [T, ..., D] in bfloat16, float16 or float32.
        use_ue8m0: Rounds each scale up to a power of two.
        backend: Forces a back end.
    """
    _quantise_op(
        checks.as_tensor("cache", cache),
        checks.as_tensor("scale_cache", scale_cache),
        checks.as_tensor("slots", checks.as_integers("slots", slots, cache)),
        checks.as_tensor("rows", rows),
        checks.as_flag("use_ue8m0", use_ue8m0),
        dispatch.as_backend_name(backend),
    )
    return cache


def as_scale_cache(name: str, scales: Tensor, cache: Tensor) -> Tensor:
    """Return it with an axis of groups."""
    grouped = scales[..., None] if scales.ndim == cache.ndim - 1 else scales
    if grouped.shape[:-1] != cache.shape[:-1]:
        expected = f"shape {list(cache.shape[:-1])}, with or without an axis of groups"
        checks.refuse(name, expected, list(scales.shape))
    checks.check_kind(name, grouped, FLOATS, cache.device)
    check_groups(name, grouped.shape[-1], cache.shape[-1])
    library.check_no_repeats(name, grouped)
    if library.overlap(cache, grouped):
        checks.refuse(name, "memory of its own", "part of the cache of codes")
    return grouped


def _check_slots(cache: Tensor, slots: Tensor) -> tuple[int, ...]:
    """Return the shape of the rows."""
    checks.check_rank("slots", slots, 1, "[T]")
    checks.check_kind("slots", slots, checks.INDEX_DTYPES, cache.device)
    library.check_no_repeats("cache", cache)
    return slots.shape[0], *cache.shape[2:]


def _write(run: Run, cache: Tensor, slots: Tensor, rows: Tensor, backend: str | None) -> None:
    checks.check_least_rank("cache", cache, 2, "[pages, page_size, ...]")
    checks.check_kind("cache", cache, checks.STORED_DTYPES, cache.device)
    checks.check_tensor("rows", rows, _check_slots(cache, slots), (cache.dtype,), cache.device)
    slots, rows = library.apart_from([cache], slots, rows)
    run("write_cache", WriteCall(cache, slots, rows), backend)


def _quantise(
    run: Run,
    cache: Tensor,
    scale_cache: Tensor,
    slots: Tensor,
    rows: Tensor,
    use_ue8m0: bool,
    backend: str | None,
) -> None:
    checks.check_least_rank("cache", cache, 3, "[pages, page_size, ..., D]")
    checks.check_kind("cache", cache, CODES, cache.device)
    checks.check_size("cache", cache.shape[2:].numel(), 1, checks.INT32_MAX, "items a row")
    scale_cache = as_scale_cache("scale_cache", scale_cache, cache)
    checks.check_tensor("rows", rows, _check_slots(cache, slots), FLOATS, cache.device)
    slots, rows = library.apart_from([cache, scale_cache], slots, rows)
    run("write_quantised_cache", WriteCall(cache, slots, rows, scale_cache, use_ue8m0), backend)


_write_op = library.register(
    "write_cache", "Tensor(a!) cache, Tensor slots, Tensor rows, str? backend=None", "()", _write
)
_quantise_op = library.register(
    "write_quantised_cache",
    "Tensor(a!) cache, Tensor(b!) scale_cache, Tensor slots, Tensor rows, bool use_ue8m0=False, "
    "str? backend=None",
    "()",
    _quantise,
)
