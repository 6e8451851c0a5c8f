"""kv_encode and kv_decode: the ops behind the KV cache's modes. Private to npu_ops."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.op import Run
from npu_ops.formats import keys as cache_modes
from npu_ops.ops.kv_cache.calls import DecodeCall, EncodeCall

_ENCODED_MODES = cache_modes.MODES[1:]


def _encode(run: Run, values: Tensor, mode: str, name: str, backend: str | None) -> Tensor:
    mode = checks.as_choice("mode", mode, _ENCODED_MODES)
    checks.check_rank(name, values, 3, "[tokens, heads, width]")
    checks.check_kind(name, values, cache_modes.DTYPES, values.device)
    checks.check_size(name, values.shape[2], 1, cache_modes.MAX_WIDTH, "channels")
    items, dtype = cache_modes.stored_row(mode, values.shape[2], values.dtype)
    rows = values.new_empty((*values.shape[:2], items), dtype=dtype)
    run("kv_encode", EncodeCall(values, rows, mode, name), backend)
    return rows


def _decode(
    run: Run, rows: Tensor, mode: str, width: int, dtype: torch.dtype, backend: str | None
) -> Tensor:
    mode = checks.as_choice("mode", mode, _ENCODED_MODES)
    checks.check_between("width", width, 1, cache_modes.MAX_WIDTH)
    checks.check_dtype("dtype", dtype, cache_modes.DTYPES)
    items, stored = cache_modes.stored_row(mode, width, dtype)
    checks.check_rank("rows", rows, 3, "[tokens, heads, bytes]")
    checks.check_tensor("rows", rows, (*rows.shape[:2], items), (stored,), rows.device)
    out = rows.new_empty((*rows.shape[:2], width), dtype=dtype)
    run("kv_decode", DecodeCall(rows.contiguous(), out, mode), backend)
    return out


kv_encode = library.register(
    "kv_encode", "Tensor values, str mode, str name, str? backend=None", "Tensor", _encode
)
kv_decode = library.register(
    "kv_decode",
    "Tensor rows, str mode, int width, ScalarType dtype, str? backend=None",
    "Tensor",
    _decode,
)
