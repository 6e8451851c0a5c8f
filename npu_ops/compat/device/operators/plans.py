"""The operators that plan how DeepSeek-V4's indexer and attention share out their work.

A card's plan lists each core's queries, so one that was made for another batch gives wrong results
there. Ours holds what the plan was made for, which lets the operator that takes it refuse that.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.backends.ascend import v4
from npu_ops.compat.device.operators.arguments import (
    INT32,
    expect,
    expect_optional,
    is_real,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import unwritten
from npu_ops.compat.device.operators.declaration import operator

_SIZE = 1024
_MODES = """The plan is not a card's. It records the heads and TND query lengths, and the operator
that takes it refuses one that was made for others."""
_SOURCES = {
    v4.VLLM: "vllm-ascend's binding and caller.",
    v4.RECIPES: "cann-recipes-infer's binding.",
}
_LENGTHS = """Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_ori_kv=None,
Tensor? cu_seqlens_cmp_kv=None, Tensor? seqused_q=None, Tensor? seqused_kv=None, int batch_size=0,
int max_seqlen_q=0, int max_seqlen_kv=0, int ori_topk=0, int cmp_topk=0"""


def _fingerprint(kind: str, heads: int, ends: Tensor | None) -> int:
    return zlib.crc32(repr((kind, heads, ends is None or ends.tolist())).encode()) >> 1


def _plan(kind: str, heads: int, ends: Tensor | None, like: Tensor) -> Tensor:
    plan = unwritten(like, (_SIZE,), torch.int32)
    if is_real(plan):
        plan[0] = _fingerprint(kind, heads, ends)
    return plan


def expect_plan(metadata: Tensor | None, kind: str, heads: int, ends: Tensor | None) -> None:
    plan = expect("metadata", metadata, (_SIZE,), INT32)
    if is_real(plan) and plan[0] != _fingerprint(kind, heads, ends):
        expected = f"the {kind}'s plan for these {heads} heads and query lengths"
        checks.refuse("metadata", expected, "another")


def _lengths(given: dict[str, Any], *names: str) -> Tensor:
    """Check the named lengths, and return one of them."""
    for name in names:
        expect_optional(name, given[name], ("B",), INT32)
    tensors = [given[name] for name in names if given[name] is not None]
    return checks.as_tensor(" or ".join(names), tensors[0] if tensors else None)


def _plan_indexer(num_heads_q: int, num_heads_k: int, layout_query: str, **given: Any) -> Tensor:
    one_of("num_heads_k", num_heads_k, (1,))
    one_of("layout_query", layout_query, ("BSND", "TND"))
    name, ends = "actual_seq_lengths_query", None
    like = _lengths(given, name, "actual_seq_lengths_key")
    if layout_query == "TND":
        ends = checks.as_tensor(name, given[name])
    return _plan("indexer", num_heads_q, ends, like)


def _plan_attention(num_heads_q: int, num_heads_kv: int, layout_q: str, **given: Any) -> Tensor:
    one_of("num_heads_kv", num_heads_kv, (1,))
    one_of("layout_q", layout_q, ("BSND", "TND"))
    like, ends = _lengths(given, "cu_seqlens_q", "seqused_kv"), None
    if layout_q == "TND":
        ends = checks.as_tensor("cu_seqlens_q", given["cu_seqlens_q"])
    return _plan("attention", num_heads_q, ends, like)


for _namespace, _star, _device in ((v4.VLLM, "", "npu"), (v4.RECIPES, "*,", "npu:0")):
    _ratio, _left = (4, 128) if _namespace == v4.VLLM else (-1, 127)
    _LAST = f"""int ori_win_right=0, str layout_q='BSND', str layout_kv='PA_ND',
    bool has_ori_kv=True, bool has_cmp_kv=True, str device='{_device}') -> Tensor"""
    _SIGNATURES = {
        v4.INDEXER: f"""(int num_heads_q, int num_heads_k, int head_dim, int query_quant_mode,
        int key_quant_mode, {_star} Tensor? actual_seq_lengths_query=None,
        Tensor? actual_seq_lengths_key=None, int batch_size=0, int max_seqlen_q=0,
        int max_seqlen_k=0, str layout_query='BSND', str layout_key='BSND', int sparse_count=2048,
        int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
        int cmp_ratio=1, str device='{_device}') -> Tensor""",
        v4.ATTENTION: f"""(int num_heads_q, int num_heads_kv, int head_dim, {_star} {_LENGTHS},
        int cmp_ratio={_ratio}, int ori_mask_mode=4, int cmp_mask_mode=3, int ori_win_left={_left},
        {_LAST}""",
        v4.QUANTISED_ATTENTION: f"""(int num_heads_q, int num_heads_kv, int head_dim,
        int kv_quant_mode, {_star} {_LENGTHS}, int tile_size=0, int rope_head_dim=0,
        int cmp_ratio=-1, int ori_mask_mode=4, int cmp_mask_mode=3, int ori_win_left=127,
        {_LAST}""",
    }
    for _planned, _signature in _SIGNATURES.items():
        operator(
            f"{_namespace}::{v4.name_in(_namespace, _planned)}_metadata{_signature}",
            chips=v4.CHIPS[_namespace, _planned],
            modes=_MODES,
            source=_SOURCES[_namespace],
        )(_plan_indexer if _planned == v4.INDEXER else _plan_attention)
