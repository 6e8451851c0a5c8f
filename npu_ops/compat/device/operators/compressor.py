"""DeepSeek-V4's compressor, and the operator that finds its entries' angles and slots."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.backends.ascend import v4
from npu_ops.compat.device.operators import ragged
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    INT32,
    chip,
    expect,
    expect_contiguous_pages,
    expect_entries,
    expect_optional,
    is_real,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import paired_rope, product, unwritten
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.torch_npu import _chip

_OPERANDS = """Tensor x, Tensor wkv, Tensor wgate, Tensor(a!) state_cache, Tensor ape,
Tensor norm_weight, Tensor rope_sin, Tensor rope_cos"""
_ENTRIES = """Tensor rope_cos, Tensor rope_sin, Tensor cu_seqlens, Tensor start_pos,
Tensor kv_block_table, int kv_block_size, int slot_mapping_format, int compress_ratio"""
_FLAT, _PAGE_AND_ROW = 1, 2


def compressor(
    namespace: str,
    *,
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    state_block_table: Tensor | None,
    cu_seqlens: Tensor | None,
    seqused: Tensor | None,
    start_pos: Tensor | None,
    rope_head_dim: int,
    cmp_ratio: int,
    coff: int,
    norm_eps: float,
    rotary_mode: int,
    cache_mode: int,
) -> Tensor:
    if chip().name == "A5" and (rotary_mode == 1 or cache_mode == 2):
        not_emulated("rotary_mode=1" if rotary_mode == 1 else "cache_mode=2")
    one_of("rotary_mode", rotary_mode, (v4.PAIRS,))
    one_of("cache_mode", cache_mode, (1,))
    checks.check_size("x", x.ndim, 2, 3, "dimensions")
    checks.check_rank("norm_weight", norm_weight, 1, "[D]")
    (*rows, hidden), width = x.shape, len(norm_weight)
    _chip.enforce(
        v4.unsupported_compressor(chip(), x.dtype, hidden, width, cmp_ratio, coff, rope_head_dim)
    )
    gain = v4.compressor_gain(chip(), namespace, x.dtype)
    one_of("norm_weight", norm_weight.dtype, (gain,))
    expect("wkv", wkv, (coff * width, hidden), (x.dtype,))
    expect("wgate", wgate, wkv.shape, (x.dtype,))
    expect("ape", ape, (cmp_ratio, coff * width), FLOAT32)
    expect("state_cache", state_cache, ("pages", "page", 2 * coff * width), FLOAT32)
    expect_contiguous_pages(state_cache=state_cache)
    table = expect("state_block_table", state_block_table, ("B", "pages"), INT32)
    room = ragged.lengths("cu_seqlens", cu_seqlens, rows, len(table))
    expect_optional("seqused", seqused, (len(table),), INT32)
    expect_optional("start_pos", start_pos, (len(table),), INT32)
    if x.ndim == 3:
        shape = [rows[0], -(-rows[1] // cmp_ratio)]
    else:
        shape = [min(rows[0], rows[0] // cmp_ratio + len(table))]
    expect("rope_sin", rope_sin, (*shape, v4.ROPE), dict.fromkeys((gain, *FLOAT32)))
    expect("rope_cos", rope_cos, rope_sin.shape, (rope_sin.dtype,))
    entries = unwritten(x, (*shape, width), torch.float32)
    if not is_real(x) or not x.numel():
        return entries.to(x.dtype)

    used, start = room if seqused is None else seqused, start_pos
    start = torch.zeros_like(used) if start is None else start
    checks.check_entries("seqused", used, (used < 0) | (used > room), "0 to the request's length")
    expect_entries("start_pos", start, 0, checks.INT32_MAX)
    request, step = ragged.places(used)
    tokens = x.flatten(0, -2)[(room.cumsum(0) - room)[request] + step]
    first_read = (start // cmp_ratio + 1 - coff) * cmp_ratio
    with _state_in_use(state_cache, table, first_read, start, start + used) as (state, own_table):
        npu_ops.compress(
            entries.view(-1, 1, 1, width),
            state,
            product(tokens, wkv.T),
            product(tokens, wgate.T),
            ape,
            norm_weight.float(),
            torch.zeros(v4.ROPE // 2),  # the caller's own angles are applied below
            block_table=_result_rows(start, start + used, cmp_ratio, shape),
            state_table=own_table,
            key_lens=start + used,
            query_lens=used,
            eps=norm_eps,
            backend=_chip.backend(),
        )
    entries[..., -v4.ROPE :] = paired_rope(entries[..., -v4.ROPE :], rope_cos, rope_sin)
    return entries.to(x.dtype)


@contextlib.contextmanager
def _state_in_use(
    state: Tensor, table: Tensor, first_read: Tensor, start: Tensor, end: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a copy of the pages that the call uses, and its table. Then store the new tokens.

    Our op refuses to lose an unfinished entry's tokens, but the vendor's reads page 0 for them and
    stores nothing. vllm-ascend relies on that for the requests that pad a graph's batch.
    """
    size, spanned = state.shape[1], table.shape[1] * state.shape[1]
    expected = f"a request that ends within state_block_table's {spanned} tokens"
    checks.check_entries("start_pos", start, end > spanned, expected)
    begins = torch.arange(table.shape[1]) * size
    before_end = (begins < end[:, None]) & (start < end)[:, None]
    used, written = (before_end & (begins + size > x[:, None]) for x in (first_read, start))
    expect_entries("state_block_table", table * used, 0, len(state) - 1)
    own_table = used.flatten().cumsum(0).view_as(used) * used
    own = state[torch.cat([table.new_zeros(1), table[used]])]
    yield own, own_table
    written &= table > 0
    state[table[written]] = own[own_table[written]]


def _result_rows(start: Tensor, end: Tensor, ratio: int, shape: list[int]) -> Tensor:
    """A table of one-row pages, which sends each new entry to its row of the result."""
    first, count = start // ratio, end // ratio - start // ratio
    offset = count.cumsum(0) - count if len(shape) == 1 else torch.arange(shape[0]) * shape[1]
    step = torch.arange(int(end.max()) // ratio + 1) - first[:, None]
    return (offset[:, None] + step).where((step >= 0) & (step < count[:, None]), 0)


operator(
    f"""_C_ascend::compressor({_OPERANDS}, Tensor? state_block_table, Tensor? cu_seqlens,
    Tensor? seqused, Tensor? start_pos, int rope_head_dim, int cmp_ratio, int coff, float norm_eps,
    int rotary_mode, int cache_mode) -> Tensor""",
    chips=v4.CHIPS[v4.VLLM, v4.COMPRESSOR],
    modes="""DeepSeek-V4's three compressors, on packed or padded tokens. It updates the state,
    except where the table holds 0, and returns the new entries. Its other rows are NaN. On A2 and
    A3, `norm_weight` has the dtype of `x`.""",
    missing="A5's rotation of halves, and its state in a ring.",
    source="vllm-ascend's binding, tiling and caller, and cann-recipes-infer's page.",
)(functools.partial(compressor, v4.VLLM))

operator(
    f"""custom::compressor({_OPERANDS}, int rope_head_dim, int cmp_ratio, *,
    Tensor? state_block_table=None, Tensor? cu_seqlens=None, Tensor? seqused=None,
    Tensor? start_pos=None, int coff=1, float norm_eps=1e-6, int rotary_mode=1, int cache_mode=1)
    -> (Tensor)""",
    chips=v4.CHIPS[v4.RECIPES, v4.COMPRESSOR],
    modes="It is `_C_ascend::compressor`, with `norm_weight` and the angles in float32.",
    missing="The same as for `_C_ascend::compressor`.",
    source="cann-recipes-infer's binding and page.",
)(functools.partial(compressor, v4.RECIPES))


@operator(
    f"""_C_ascend::compressor_metadata({_ENTRIES}, int num_compressed_tokens, int num_reqs_actual)
    -> (Tensor, Tensor, Tensor)""",
    modes="""It gives each new entry its angles, and its slot as one number or as a page and a row.
    Padding, and an entry beyond either table, gets no rotation and the slot or page -1.""",
    source="vllm-ascend's binding and kernel.",
)
def compressor_metadata(
    rope_cos: Tensor,
    rope_sin: Tensor,
    cu_seqlens: Tensor,
    start_pos: Tensor,
    kv_block_table: Tensor,
    kv_block_size: int,
    slot_mapping_format: int,
    compress_ratio: int,
    num_compressed_tokens: int,
    num_reqs_actual: int,
) -> tuple[Tensor, Tensor, Tensor]:
    positions, width = expect("rope_cos", rope_cos, ("positions", "D"), FLOATS).shape
    expect("rope_sin", rope_sin, rope_cos.shape, (rope_cos.dtype,))
    expect("cu_seqlens", cu_seqlens, ("B + 1",), INT32)
    expect("start_pos", start_pos, ("B",), INT32)
    pages = expect("kv_block_table", kv_block_table, ("B", "pages"), INT32).shape[1]
    one_of("slot_mapping_format", slot_mapping_format, (_FLAT, _PAGE_AND_ROW))
    checks.check_between("kv_block_size", kv_block_size, 1)
    checks.check_between("compress_ratio", compress_ratio, 1)
    checks.check_between("num_compressed_tokens", num_compressed_tokens, 1)
    most = min(len(cu_seqlens) - 1, len(start_pos), len(kv_block_table))
    checks.check_between("num_reqs_actual", num_reqs_actual, 1, most)

    cos = rope_cos.new_ones(num_compressed_tokens, 1, 1, width)
    sin, slots = torch.zeros_like(cos), start_pos.new_full((num_compressed_tokens,), -1)
    if is_real(rope_cos):
        start, new = start_pos[:num_reqs_actual], cu_seqlens.diff()[:num_reqs_actual]
        first = start // compress_ratio
        count = ((start + new) // compress_ratio - first) * ((start >= 0) & (new > 0))
        request, step = (each[:num_compressed_tokens] for each in ragged.places(count))
        entry = first[request] + step
        page = kv_block_table[request, (entry // kv_block_size).clamp(max=pages - 1)]
        held = (entry < pages * kv_block_size) & (page >= 0) & (entry * compress_ratio < positions)
        [row] = held.nonzero(as_tuple=True)
        cos[row, 0, 0] = rope_cos[entry[row] * compress_ratio]
        sin[row, 0, 0] = rope_sin[entry[row] * compress_ratio]
        slots[row] = (page * kv_block_size + entry % kv_block_size)[row].int()
    if slot_mapping_format == _PAGE_AND_ROW:
        slots = torch.stack([slots // kv_block_size, slots % kv_block_size], 1)
    return cos, sin, slots


@operator(
    f"""_C_ascend::compressor_metadata_out({_ENTRIES}, int num_reqs_actual, Tensor(a!) compress_cos,
    Tensor(b!) compress_sin, Tensor(c!) slot_mapping) -> (Tensor(a!), Tensor(b!), Tensor(c!))""",
    modes="It is `compressor_metadata`, into the caller's tensors.",
    source="vllm-ascend's binding.",
)
def compressor_metadata_out(
    compress_cos: Tensor, compress_sin: Tensor, slot_mapping: Tensor, **given: Any
) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_least_rank("compress_cos", compress_cos, 2, "[rows, ..., D]")
    cos, sin, slots = compressor_metadata(**given, num_compressed_tokens=len(compress_cos))
    shape = len(cos), *[1] * (compress_cos.ndim - 2), cos.shape[-1]
    expect("compress_cos", compress_cos, shape, (cos.dtype,))
    expect("compress_sin", compress_sin, shape, (cos.dtype,))
    expect("slot_mapping", slot_mapping, slots.shape, INT32)
    compress_cos.copy_(cos.view(shape))
    compress_sin.copy_(sin.view(shape))
    return compress_cos, compress_sin, slot_mapping.copy_(slots)
