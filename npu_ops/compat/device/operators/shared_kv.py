"""DeepSeek-V4's attention over a window and a compressed cache, whose rows are keys and values."""

import functools
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.backends.ascend import v4
from npu_ops.compat.device.operators import plans, ragged
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    INT32,
    chip,
    expect,
    expect_contiguous_pages,
    is_real,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import only_rows, unwritten
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.torch_npu import _chip

_TENSORS = """Tensor? ori_kv=None, Tensor? cmp_kv=None, Tensor? ori_sparse_indices=None,
Tensor? cmp_sparse_indices=None, Tensor? ori_block_table=None, Tensor? cmp_block_table=None,
Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_ori_kv=None, Tensor? cu_seqlens_cmp_kv=None,
Tensor? seqused_q=None, Tensor? seqused_kv=None, Tensor? sinks=None, Tensor? metadata=None"""
_MASKS = "float softmax_scale=0.0, int cmp_ratio=0, int ori_mask_mode=4, int cmp_mask_mode=3"
_LAST = """int ori_win_right=0, str layout_q='BSND', str layout_kv='PA_ND',
bool return_softmax_lse=False) -> (Tensor out, Tensor softmax_lse)"""
_TILES = "int tile_size=0, int rope_head_dim=0"
_VENDOR_NAMES = {
    "window": "ori_kv",
    "compressed": "cmp_kv",
    "window_table": "ori_block_table",
    "block_table": "cmp_block_table",
    "query_lens": "cu_seqlens_q",
    "key_lens": "seqused_kv",
}


def attend(
    namespace: str,
    *,
    q: Tensor,
    ori_kv: Tensor | None,
    cmp_kv: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    ori_block_table: Tensor | None,
    cmp_block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_ori_kv: Tensor | None,  # these two count only for keys that are not paged
    cu_seqlens_cmp_kv: Tensor | None,
    seqused_kv: Tensor | None,
    sinks: Tensor | None,
    metadata: Tensor | None,
    softmax_scale: float,
    cmp_ratio: int,
    ori_mask_mode: int,
    cmp_mask_mode: int,
    ori_win_left: int,
    ori_win_right: int,
    layout_q: str,
    return_softmax_lse: bool,
    kv_quant_mode: int | None = None,
    tile_size: int = 0,
    rope_head_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    one_of("layout_q", layout_q, ("BSND", "TND"))
    one_of("ori_mask_mode", ori_mask_mode, (v4.BAND,))
    one_of("cmp_mask_mode", cmp_mask_mode, (v4.CAUSAL,))
    one_of("ori_win_right", ori_win_right, (0,))
    if packed := kv_quant_mode is not None:
        one_of("kv_quant_mode", kv_quant_mode, (1,))
        one_of("tile_size", tile_size, (v4.TILE,))
        one_of("rope_head_dim", rope_head_dim, (v4.ROPE,))
    checks.check_rank("q", q, len(layout_q), f"[{', '.join(layout_q)}]")
    *rows, heads, width = q.shape
    ratio, k = None if cmp_kv is None else cmp_ratio, None
    if cmp_sparse_indices is not None:
        checks.as_tensor("cmp_kv", cmp_kv)
        k = expect("cmp_sparse_indices", cmp_sparse_indices, (*rows, 1, "K"), INT32).shape[-1]
    _chip.enforce(
        v4.unsupported_attention(
            chip(), namespace, q.dtype, heads, width, ori_win_left + 1, ratio, k
        )
    )
    key_lens = expect("seqused_kv", seqused_kv, ("B",), INT32)
    ends = cu_seqlens_q if layout_q == "TND" else None
    query_lens = ragged.lengths("cu_seqlens_q", ends, rows, len(key_lens))
    plans.expect_plan(metadata, "attention", heads, ends)

    options: dict[str, Any] = {"layout": layout_q, "query_lens": query_lens, "key_lens": key_lens}
    options["sinks"] = expect("sinks", sinks, (heads,), FLOAT32)
    options["window"] = _rows("ori_kv", ori_kv, q, packed)
    options["window_table"] = expect("ori_block_table", ori_block_table, ("B", "pages"), INT32)
    if cmp_kv is not None:
        options |= {"compressed": _rows("cmp_kv", cmp_kv, q, packed), "compress_ratio": cmp_ratio}
        options["block_table"] = expect("cmp_block_table", cmp_block_table, ("B", "pages"), INT32)
    lse = unwritten(q, (*rows, heads, 1) if return_softmax_lse else (0,), torch.float32)
    if not is_real(q):
        return q.new_empty(q.shape), lse

    seen = _tokens_seen(query_lens, key_lens, q.shape[:-2].numel()).view(rows)
    if cmp_sparse_indices is not None:
        options["indices"] = _entries_read(cmp_sparse_indices, seen // cmp_ratio)
    with _chip.renaming(_VENDOR_NAMES):
        out: Any = npu_ops.compressed_attention(
            q, scale=softmax_scale, window_size=v4.WINDOW, **options, backend=_chip.backend()
        )
    if layout_q == "TND" and (used := int(query_lens.sum())) < len(q):
        out = only_rows(torch.arange(len(q)) < used, out)
    return out, lse


def _rows(name: str, cache: Tensor | None, q: Tensor, packed: bool) -> Any:
    width, dtype = (v4.PACKED_BYTES, torch.float8_e4m3fn) if packed else (v4.WIDTH, q.dtype)
    cache = expect(name, cache, ("pages", "page", 1, width), (dtype,))
    _chip.enforce(chip().first_limit(chip().unsupported_page_size(cache.shape[1])))
    expect_contiguous_pages(**{name: cache})
    if packed and is_real(cache):
        return npu_ops.packed_views(cache.view(torch.uint8), "ascend_v4")
    return cache


def _tokens_seen(query_lens: Tensor, key_lens: Tensor, rows: int) -> Tensor:
    """For each row, with its own token. A row outside every request sees none."""
    request, step = ragged.places(query_lens)
    seen = ((key_lens - query_lens)[request] + step + 1).clamp(min=0)
    return torch.nn.functional.pad(seen, (0, rows - len(seen)))


def _entries_read(indices: Tensor, finished: Tensor) -> Tensor:
    """The kernel's softmax covers as many of a row's indices as the row has finished entries.

    It looks for no -1 among those, and would attend to whatever its buffer last held.
    """
    finished = finished[..., None, None]
    read = torch.arange(indices.shape[-1]) < finished
    bad = read & ((indices < 0) | (indices >= finished))
    expected = "a finished entry, in as many places as the query has finished entries"
    checks.check_entries("cmp_sparse_indices", indices, bad, expected)
    return indices.where(read, -1)


_SIGNATURES = {
    (v4.VLLM, v4.ATTENTION): f"Tensor q, *, {_TENSORS}, {_MASKS}, int ori_win_left=128",
    (v4.RECIPES, v4.ATTENTION): f"Tensor q, *, {_TENSORS}, {_MASKS}, int ori_win_left=127",
    (v4.VLLM, v4.QUANTISED_ATTENTION): f"""Tensor q, int kv_quant_mode, {_TENSORS}, {_TILES},
    {_MASKS}, int ori_win_left=127""",
    (v4.RECIPES, v4.QUANTISED_ATTENTION): f"""Tensor q, int kv_quant_mode, *, {_TENSORS}, {_TILES},
    {_MASKS}, int ori_win_left=127""",
}
_MODES = {
    (v4.VLLM, v4.ATTENTION): """One softmax over a paged window of 128 tokens, the sinks, and all or
    the chosen entries of a compressed cache. `ori_win_left` must be set to 127. A row needs as many
    indices as it has finished entries, up to K. The lse is NaN.""",
    (v4.RECIPES, v4.ATTENTION): "It is the `_C_ascend` operator, for 64 heads and 512 indices.",
    (v4.VLLM, v4.QUANTISED_ATTENTION): """It is `npu_sparse_attn_sharedkv` on 640-byte rows, for 64
    or 128 heads.""",
    (v4.RECIPES, v4.QUANTISED_ATTENTION): "It is the `_C_ascend` operator.",
}
_SOURCES = {
    v4.VLLM: "vllm-ascend's binding, page, tiling and caller, and its kernel for A2 and A3.",
    v4.RECIPES: "cann-recipes-infer's binding and page.",
}
for (_namespace, _name), _signature in _SIGNATURES.items():
    operator(
        f"{_namespace}::{_name}({_signature}, {_LAST}",
        chips=v4.CHIPS[_namespace, _name],
        modes=_MODES[_namespace, _name],
        source=_SOURCES[_namespace],
    )(functools.partial(attend, _namespace))
