from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops import testing
from npu_ops.cli.comparisons.target import REFERENCE, Case, Cases, Target, check_equal, normal

_CODES = (torch.int8, torch.float8_e4m3fn)
_PAGES, _PAGE_SIZE = 5, 64
_SLOTS = torch.tensor([70, -1, 0, 319, 3])


def _selection() -> dict[str, Any]:
    """What the indexer picks for three requests, one of which has no key."""
    given = testing.indexer_inputs((200, 0, 31), (2, 1, 1), heads=2, page_size=_PAGE_SIZE)
    indices = REFERENCE.run(npu_ops.lightning_indexer, **given, top_k=96)
    return {"indices": indices} | {x: given[x] for x in ("block_table", "query_lens", "key_lens")}


def _mla(query: Tensor, rows: Tensor, code: torch.dtype | None, **options: Any) -> Any:
    key, scales, rope = rows[..., :512], None, rows[..., 512:]
    if code is not None:
        cache = rows.new_empty(*rows.shape[:3], 656, dtype=code)
        key, scales, packed_rope = npu_ops.packed_views(cache, "ascend_mla")
        assert packed_rope is not None
        slots = torch.arange(_PAGES * _PAGE_SIZE, device=rows.device)
        latents = rows[..., :512].flatten(0, 1)
        npu_ops.write_quantised_cache(key, scales, slots, latents, backend="reference")
        rope = packed_rope.copy_(rope)
    options |= {"query_rope": query[..., 512:], "key_rope": rope, "key_scale": scales}
    return npu_ops.sparse_attention(query[..., :512], key, key, scale=0.05, **options)


def _check_close(op: Any, arguments: Any, options: Any, tolerance: float, target: Target) -> None:
    actual, expected = (each.run(op, *arguments, **options) for each in (target, REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def _attention_cases() -> Iterator[Case]:
    selection, rows = _selection(), normal(_PAGES, _PAGE_SIZE, 1, 576).bfloat16()
    for code in (None, *_CODES):
        arguments = normal(3, 2, 16, 576).bfloat16(), rows, code
        yield partial(_check_close, _mla, arguments, selection, 2e-2)
    grouped = selection | {"indices": selection["indices"].expand(-1, -1, 2, -1), "scale": 0.2}
    grouped |= {"sinks": normal(6), "return_lse": True}
    operands = normal(3, 2, 6, 37), *(normal(_PAGES, _PAGE_SIZE, 2, width) for width in (37, 24))
    yield partial(_check_close, npu_ops.sparse_attention, operands, grouped, 1e-4)


def _slots_cases() -> Iterator[Case]:
    given = _selection() | {"page_size": _PAGE_SIZE}
    del given["key_lens"]
    yield partial(check_equal, npu_ops.positions_to_slots, (), given)


def _empty_caches(beside: Tensor, dtype: torch.dtype, groups: int) -> tuple[Tensor, Tensor]:
    slots = _PAGES, _PAGE_SIZE, 1
    codes = beside.new_zeros(*slots, beside.shape[-1], dtype=torch.int8).view(dtype)
    return codes, beside.new_zeros(*slots, groups, dtype=torch.float32)


def _write(slots: Tensor, rows: Tensor, **options: Any) -> Tensor:
    cache = rows.new_zeros(_PAGES, _PAGE_SIZE, *rows.shape[1:])
    return npu_ops.write_cache(cache, slots, rows, **options)


def _write_cases() -> Iterator[Case]:
    for dtype in (torch.bfloat16, torch.float32, torch.int8):
        yield partial(check_equal, _write, (_SLOTS, (normal(5, 1, 70) * 9).to(dtype)), {})


def _quantise(slots: Tensor, rows: Tensor, code: torch.dtype, **options: Any) -> Any:
    cache, scales = _empty_caches(rows, code, 4)
    npu_ops.write_quantised_cache(cache, scales, slots, rows, **options)
    return cache.view(torch.int8), scales


def _quantising_cases() -> Iterator[Case]:
    for code in _CODES:
        for width, use_ue8m0 in ((512, False), (148, True)):
            arguments = _SLOTS, normal(5, 1, width).bfloat16(), code
            yield partial(check_equal, _quantise, arguments, {"use_ue8m0": use_ue8m0})


def _prolog(code: torch.dtype, query: Tensor, *inputs: Any, **options: Any) -> Any:
    cache, scales = _empty_caches(query, code, 1)
    codes, scale, weights = npu_ops.indexer_prolog(*(query, *inputs, cache, scales), **options)
    assert scale is not None
    return codes.float() * scale[..., None], cache.float() * scales, weights


def _prolog_cases() -> Iterator[Case]:
    angles = normal(5, 32)
    inputs = normal(5, 4, 128), normal(5, 128), normal(5, 4), angles.cos(), angles.sin()
    # A last bit can move a code by one step.
    for code, step in zip(_CODES, (0.05, 0.13), strict=True):
        for switched in (False, True):
            options = {"slots": _SLOTS, "interleaved": switched, "rope_last": switched}
            yield partial(_check_close, _prolog, (code, *inputs, *normal(2, 128)), options, step)


CHECKS: dict[str, Cases] = {
    "sparse_attention": _attention_cases,
    "positions_to_slots": _slots_cases,
    "write_cache": _write_cases,
    "write_quantised_cache": _quantising_cases,
    "indexer_prolog": _prolog_cases,
}
