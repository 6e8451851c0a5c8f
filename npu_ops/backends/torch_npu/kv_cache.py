"""Writes a cache's rows with the vendor's scatter."""

import torch

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.kv_cache.write import without_skips
from npu_ops.backends.torch_npu import vendor
from npu_ops.ops.kv_cache.calls import WriteCall

_OPERATOR = "npu_scatter_nd_update_"
_OF_SIZE = {1: torch.int8, 2: torch.float16, 4: torch.float32, 8: torch.int64}


def _unsupported_reason(call: WriteCall) -> str | None:
    if not call.cache.is_contiguous():
        return "it would copy a cache that is not contiguous"
    return vendor.missing_reason(_OPERATOR)


@kernel("write_cache", unsupported_reason=_unsupported_reason)
def run(call: WriteCall) -> None:
    if call.cache.numel() == 0 or call.rows.numel() == 0:
        return
    chip, dtype = vendor.chip(), call.cache.dtype
    dtype = dtype if dtype in chip.scattered else _OF_SIZE[dtype.itemsize]
    cache, rows = call.cache.detach().flatten(0, 1).view(dtype), call.rows.view(dtype)
    slots = call.slots.long()[:, None]
    if chip.scatter_skips:
        slots = slots.where((slots >= 0) & (slots < len(cache)), -1)
    else:
        slots, rows = without_skips(cache, slots, rows)
    vendor.call(_OPERATOR, cache, slots, rows)
