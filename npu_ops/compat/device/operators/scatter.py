"""Plain writes into a cache, and the hint that prefetches weights."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat import torch_npu
from npu_ops.compat.device.operators import pages, ragged
from npu_ops.compat.device.operators.arguments import (
    HALVES,
    INT8,
    INT32,
    expect,
    expect_contiguous,
    expect_contiguous_pages,
    expect_entries,
    is_real,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.declaration import A2_A3, OPERATORS, operator
from npu_ops.compat.torch_npu import _chip

_PAGED = """Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None,
Tensor? seq_lens=None, str? cache_mode='PA_NZ')"""


@operator(
    "npu::npu_scatter_nd_update(Tensor input, Tensor indices, Tensor updates) -> Tensor",
    modes="It is `npu_scatter_nd_update_` on a copy.",
    source="op-plugin's page.",
)
def npu_scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    copy = input.clone(memory_format=torch.contiguous_format)
    return torch_npu.npu_scatter_nd_update_(copy, indices, updates)


@operator(
    "_C_ascend::npu_scatter_nd_update_v2(Tensor(a!) var, Tensor indices, Tensor update) -> ()",
    chips=A2_A3,
    modes="""It is `npu_scatter_nd_update_` for pages that may lie apart, and `update` may have any
    shape that holds its rows. A first index of -1 is skipped.""",
    source="vllm-ascend's binding, kernel and callers.",
)
def npu_scatter_nd_update_v2(var: Tensor, indices: Tensor, update: Tensor) -> None:
    checks.check_least_rank("indices", indices, 2, "[..., a]")
    checks.check_dtype("indices", indices.dtype, checks.INDEX_DTYPES)
    expect_contiguous_pages(var=var)
    shape = torch.Size((*indices.shape[:-1], *var.shape[indices.shape[-1] :]))
    if update.numel() != shape.numel():
        checks.refuse("update", f"as many values as shape {list(shape)}", list(update.shape))
    # The kernel sums the indices into one offset, so a later -1 would reach the page before.
    expect_entries("indices, after the first", indices[..., 1:], 0, checks.INT32_MAX)
    with _chip.renaming({"input": "var", "updates": "update"}):
        torch_npu.npu_scatter_nd_update_(var, indices, update.reshape(shape))


@operator(
    "custom::scatter_nd_update_asc(Tensor(a!) var, Tensor indices, Tensor update) -> ()",
    chips=A2_A3,
    modes="It writes rows of 1, 128 or 512 channels. A negative index is skipped.",
    source="cann-recipes-infer's binding and page.",
)
def scatter_nd_update_asc(var: Tensor, indices: Tensor, update: Tensor) -> None:
    width = expect("var", var, ("rows", "D"), (*HALVES, *INT8)).shape[1]
    one_of("var's channels", width, (1, 128, 512))
    slots = expect("indices", indices, ("T", 1), checks.INDEX_DTYPES).clamp(min=-1)
    expect("update", update, (len(slots), width), (var.dtype,))
    expect_contiguous(var=var)
    pages.expect_slots("indices", slots, var[:, None, None])
    pages.write(var[:, None, None], slots, update)


@operator(
    f"""npu::npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache,
    Tensor(b!) value_cache, {_PAGED} -> ()""",
    modes="Plain and NZ caches. A slot of -1 is skipped.",
    missing="Keys of four dimensions, which are for compression.",
    source="op-plugin's page. vllm-ascend pads the slots with -1.",
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None,
) -> None:
    if key.ndim == 4:
        not_emulated("key of four dimensions")
    one_of("cache_mode", cache_mode, (None, "Norm", "PA_NZ"))
    tokens, heads, _ = expect("key", key, ("T", "N", "D"), checks.STORED_DTYPES).shape
    expect("value", value, (tokens, heads, "D"), (key.dtype,))
    expect("slot_mapping", slot_mapping, (tokens,), checks.INDEX_DTYPES)
    targets = []
    for name, cache, rows in (("key_cache", key_cache, key), ("value_cache", value_cache, value)):
        if cache_mode == "PA_NZ":
            tile, width = 32 // key.itemsize, heads * rows.shape[2]
            multiple_of(f"{name}'s row", width, tile)
            cache = expect(name, cache, ("pages", width // tile, "page", tile), (key.dtype,))
            targets.append(cache.transpose(1, 2))
        else:
            targets.append(expect(name, cache, ("pages", "page", *rows.shape[1:]), (key.dtype,)))
        pages.expect_slots("slot_mapping", slot_mapping, targets[-1])
    pages.write(targets[0], slot_mapping, key)
    pages.write(targets[1], slot_mapping, value)


@operator(
    f"""npu::npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache,
    Tensor value_cache, {_PAGED} -> (Tensor, Tensor)""",
    modes="It is `npu_scatter_pa_kv_cache` on copies of the caches.",
    missing="The same as for `npu_scatter_pa_kv_cache`.",
    source="op-plugin's binding.",
)
def npu_scatter_pa_kv_cache_functional(**given: Any) -> tuple[Tensor, ...]:
    copies = {name: given[name].clone() for name in ("key_cache", "value_cache")}
    OPERATORS["npu::npu_scatter_pa_kv_cache"](**given | copies)
    return tuple(copies.values())


def _expect_runs(*buffers: Tensor) -> None:
    for name, x in zip(("group_len", "group_key_idx", "group_key_cache_idx"), buffers, strict=True):
        expect(name, x, (buffers[0].numel(),), INT32)


@operator(
    """_C_ascend::store_kv_block_metadata(Tensor slot_mapping_npu, Tensor group_len,
    Tensor group_key_idx, Tensor group_key_cache_idx, int block_size=0) -> ()""",
    modes="""It gives each run of consecutive slots in one page its length, first token and first
    slot, and clears the rest of the three buffers.""",
    source="vllm-ascend's kernel and caller.",
    fake=lambda **_: None,
)
def store_kv_block_metadata(
    slot_mapping_npu: Tensor,
    group_len: Tensor,
    group_key_idx: Tensor,
    group_key_cache_idx: Tensor,
    block_size: int,
) -> None:
    slots = expect("slot_mapping_npu", slot_mapping_npu, ("T",), INT32)
    buffers = group_len, group_key_idx, group_key_cache_idx
    _expect_runs(*buffers)
    checks.check_between("block_size", block_size, 1)
    follows = (slots.diff(prepend=slots[:1]) == 1) & (slots % block_size != 0)
    starts = (slots >= 0) & ~follows
    first = starts.nonzero()[:, 0]
    checks.check_size("group_len", len(group_len), len(first), checks.INT32_MAX, "entries")
    lengths = (starts.cumsum(0) - 1)[slots >= 0].bincount()
    for buffer, values in zip(buffers, (lengths, first, slots[first]), strict=True):
        buffer.zero_()[: len(first)] = values


@operator(
    """_C_ascend::store_kv_block(Tensor key_in, Tensor key_cache_in, Tensor group_len,
    Tensor group_key_idx, Tensor group_key_cache_idx, int block_size=0) -> ()""",
    modes="It copies the runs that `store_kv_block_metadata` found into the cache.",
    source="vllm-ascend's kernel and caller.",
    fake=lambda **_: None,
)
def store_kv_block(
    key_in: Tensor,
    key_cache_in: Tensor,
    group_len: Tensor,
    group_key_idx: Tensor,
    group_key_cache_idx: Tensor,
    block_size: int,
) -> None:
    _expect_runs(group_len, group_key_idx, group_key_cache_idx)
    checks.check_between("block_size", block_size, 1)
    checks.check_least_rank("key_cache_in", key_cache_in, 3, "[pages, page, ...]")
    one_of("key_in", key_in.dtype, (key_cache_in.dtype,))
    width = key_cache_in.shape[2:].numel()
    one_of("key_in's row", key_in.shape[1:].numel(), (width,))
    expect_contiguous(key_cache_in=key_cache_in)
    expect_entries("group_len", group_len, 0, block_size)
    run, step = ragged.places(group_len)
    tokens, slots = group_key_idx[run] + step, group_key_cache_idx[run] + step
    expect_entries("group_key_idx, with each token's offset", tokens, 0, len(key_in) - 1)
    pages.expect_slots("group_key_cache_idx, with each token's offset", slots, key_cache_in)
    pages.write(key_cache_in.view(*key_cache_in.shape[:2], 1, width), slots, key_in[tokens])


@operator(
    "npu::npu_prefetch(Tensor input, Tensor? dependency, int max_size, int offset=0) -> ()",
    modes="It checks its arguments and does nothing more.",
    source="op-plugin's page.",
)
def npu_prefetch(input: Tensor, dependency: Tensor | None, max_size: int, offset: int) -> None:
    if max_size <= 0:
        checks.refuse("max_size", "a number of bytes above 0", max_size)
    if is_real(input):
        checks.check_between("offset", offset, 0, input.nbytes - 1)
