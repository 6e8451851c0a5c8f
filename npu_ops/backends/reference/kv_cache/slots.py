"""The slot of a position is its page times the page size, plus its offset."""

from npu_ops.backends.interface import kernel
from npu_ops.ops.kv_cache.calls import SlotsCall


@kernel("positions_to_slots", supports={"query_lens", "layout"})
def to_slots(call: SlotsCall) -> None:
    keys, positions = call.batch.keys, call.indices.long()
    if 0 in (call.batch.requests, keys.capacity):
        call.out.fill_(-1)
        return
    request, live = call.batch.live_rows(call.device)
    used = live[..., None, None] & (positions >= 0) & (positions < keys.capacity)
    page, offset = keys.locate(request[..., None, None], positions * used)
    call.out.copy_((page * keys.inner + offset).where(used, -1))
