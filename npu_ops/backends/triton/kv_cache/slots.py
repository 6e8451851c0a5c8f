"""From positions to slots, and from slots to pages. One outside the cache is skipped."""

import triton
import triton.language as tl

from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.rows import REQUESTS_AT_ONCE, Batch, batch_of, find_keys, find_query
from npu_ops.backends.triton.views import Value, View, at, ceil_div, restored, unspecialised
from npu_ops.ops.kv_cache.calls import SlotsCall

_BLOCK = 1024


@triton.jit
def find_slot(slots: View, token: Value, pages: Value, page_size: Value) -> Value:
    """Return its page and offset, and whether the cache has it."""
    slot = tl.load(at(slots, token))
    return slot // page_size, slot % page_size, (slot >= 0) & (slot // page_size < restored(pages))


@triton.jit
def _to_slots(
    batch: Batch, indices: View, out: View, heads: Value, k: Value, BLOCK: tl.constexpr
) -> None:
    row, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    outer, inner, request, left, _ = find_query(batch, row, tl.arange(0, REQUESTS_AT_ONCE))
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    positions = tl.load(at(indices, outer, inner, head, columns), columns < restored(k), -1)
    used = (positions >= 0) & (positions < tl.where(left > 0, restored(batch.keys.capacity), 0))
    page, offset, used = find_keys(batch.keys, request, 0, positions, used)
    slots = tl.where(used, page.to(tl.int64) * batch.keys.page_size + offset, -1)
    tl.store(at(out, outer, inner, head, columns), slots, columns < restored(k))


@kernel("positions_to_slots", supports={"query_lens", "layout"})
def to_slots(call: SlotsCall) -> None:
    outer, inner, heads, k = call.indices.shape
    if 0 in (call.indices.numel(), call.batch.requests, call.batch.keys.capacity):
        call.out.fill_(-1)
        return
    launch(
        _to_slots,
        (outer * inner * heads, ceil_div(k, _BLOCK)),
        batch_of(call.batch),
        views.small_view(call.indices),
        views.small_view(call.out),
        heads,
        unspecialised(k),
        _BLOCK,
    )
