"""kv_attend: the op behind KVCache.attend. Private to npu_ops."""

import math

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.op import Run
from npu_ops.formats import keys as cache_modes
from npu_ops.ops.kv_cache.calls import AttendCall


def _attend(
    run: Run,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    key_mode: str,
    value_mode: str,
    block_table: Tensor,
    length: Tensor,
    scale: float,
    causal: bool,
    backend: str | None,
) -> Tensor:
    device = keys.device
    checks.check_rank("query", query, 3, "[n, query heads, head_dim]")
    checks.check_kind("query", query, cache_modes.DTYPES, device)
    checks.check_size("query", query.shape[2], 1, cache_modes.MAX_WIDTH, "channels")
    checks.check_rank("keys", keys, 4, "[pages, page_size, heads, row]")
    checks.check_size("keys", keys.shape[1], 1, checks.INT32_MAX, "tokens a page")
    heads = keys.shape[2]
    if heads == 0 or query.shape[1] == 0 or query.shape[1] % heads:
        checks.refuse("query", f"a multiple of the cache's {heads} heads", query.shape[1])
    key_mode = _checked_mode("keys", keys, key_mode, keys, query.shape[2])
    value_mode = _checked_mode("values", values, value_mode, keys, query.shape[2])
    checks.check_rank("block_table", block_table, 1, "[entries]")
    checks.check_kind("block_table", block_table, checks.INDEX_DTYPES, device)
    checks.check_tensor("length", length, (1,), checks.INDEX_DTYPES, device)
    if not math.isfinite(scale):
        checks.refuse("scale", "a finite number", scale)

    out = torch.empty_like(query, memory_format=torch.contiguous_format)
    cache = keys, values, key_mode, value_mode, block_table, length
    run("kv_attend", AttendCall(query, *cache, scale, causal, out), backend)
    return out


def _checked_mode(name: str, pages: Tensor, mode: str, keys: Tensor, width: int) -> str:
    mode = checks.as_choice("mode", mode, cache_modes.MODES)
    items, dtype = cache_modes.stored_row(mode, width, pages.dtype)
    dtypes = cache_modes.DTYPES if mode == "none" else (dtype,)
    checks.check_tensor(name, pages, (*keys.shape[:3], items), dtypes, keys.device)
    if items > 1 and pages.stride(3) != 1:
        checks.refuse(name, "contiguous rows", f"strides {list(pages.stride())}")
    return mode


kv_attend = library.register(
    "kv_attend",
    "Tensor query, Tensor keys, Tensor values, str key_mode, str value_mode, Tensor block_table, "
    "Tensor length, float scale, bool causal, str? backend=None",
    "Tensor",
    _attend,
)
