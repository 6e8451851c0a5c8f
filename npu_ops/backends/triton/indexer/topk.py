"""Exact top-k, with one program for each row.

A long row is first cut down to a list of candidates, by several programs if there are few rows. A
search then finds the k-th best rank among them, and the winners are written by rising
position. If the sample misled, the list is made again or the whole row is searched, so the data
affects only the time. Hopper has its own kernel for the common sizes.
"""

import importlib
from types import ModuleType
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops._core.constraints import first_reason, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.indexer import ordering
from npu_ops.backends.triton.indexer.candidates import SAMPLE, UNTESTED, collect, samples_to_pass
from npu_ops.backends.triton.indexer.ordering import NO_KEY, key_of
from npu_ops.backends.triton.indexer.ranks import Rows, find_scores, score_of
from npu_ops.backends.triton.indexer.threshold import RUN, find_threshold, load_block, reaches
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.runtime import gpu_of, has_gluon
from npu_ops.backends.triton.views import Value, ceil_div, padded, restored, unspecialised
from npu_ops.ops.indexer.calls import TopkCall

_MOST_K = 1 << 15  # ordering takes time in the square of k / its run
_WAVE_BYTES = 256 << 20
_LONGEST_UNFILTERED = 8192  # a program holds such a row in its registers
_LEAST_PARTS, _MOST_PARTS, _LEAST_PART = 4, 16, 8192
_LARGEST_CLUSTER, _LEAST_IN_A_CLUSTER = 8, 16384  # programs, and scores for each
_JOINED_AT_ONCE = tl.constexpr(8192)
_CANDIDATES_HELD = 4096
_ATTEMPTS = tl.constexpr(3)


@triton.jit
def _is_long(size: Value, k: Value) -> Value:
    return (size > SAMPLE) & (size > 3 * k)


@triton.jit
def _collect_parts(
    rows: Rows,
    candidates: Value,
    counts: Value,
    k: Value,
    room: Value,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    address, start, end = find_scores(rows, row)
    if _is_long(end - start, restored(k)):
        own = candidates + (row.to(tl.int64) * (parts + 1) + part + 1) * restored(room)
        wanted = samples_to_pass(restored(k), end - start)
        found = collect(
            rows, (address, start, end), wanted, own, restored(room), part, parts, THREADS
        )
        tl.store(counts + row * parts + part, found)


@triton.jit
def _join_parts(candidates: Value, counts: Value, room: Value, PARTS: tl.constexpr) -> Value:
    """Copy the parts' lists into the one before them, and return their total length."""
    parts, lanes = tl.arange(0, PARTS)[:, None], tl.arange(0, _JOINED_AT_ONCE // PARTS)[None, :]
    sizes = tl.load(counts + parts)
    offsets = tl.cumsum(sizes, 0) - sizes
    for first in range(0, tl.minimum(tl.max(sizes), room), lanes.shape[1]):
        entries = first + lanes
        fits = (entries < sizes) & (offsets + entries < room)
        positions = tl.load(candidates + (parts + 1) * room + entries, fits)
        tl.store(candidates + offsets + entries, positions, fits)
    return tl.sum(sizes)


@triton.jit
def _list_candidates(
    rows: Rows,
    span: Value,
    candidates: Value,
    counts: Value,
    k: Value,
    room: Value,
    PARTS: tl.constexpr,
    THREADS: tl.constexpr,
) -> Value:
    """Return the entries to select from, as `load_block` takes them."""
    address, start, end = span
    is_long, wanted = _is_long(end - start, k), samples_to_pass(k, end - start)
    found, attempt = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if PARTS > 1:  # `_collect_parts` has made the first attempt
        attempt += 1
        if is_long:
            found = _join_parts(candidates, counts, room, PARTS)
    while is_long & ((found < k + UNTESTED) | (found > room)) & (attempt < _ATTEMPTS):
        if attempt > 0:
            scaled = wanted * tl.minimum(2.0 * (k + UNTESTED) / (found + 1), 8.0)
            wanted = tl.minimum(scaled.to(tl.int32) + 1, SAMPLE)
        found = collect(rows, span, wanted, candidates, room, 0, 1, THREADS)
        attempt += 1
    tl.debug_barrier()  # threads read each other's entries
    listed = tl.where((found >= k + UNTESTED) & (found <= room), found, 0)
    return address, start, tl.where(listed > 0, listed, end - start), (candidates, listed)


@triton.jit
def _write(
    block: Value, threshold: Value, indices: Value, kept: Value, keys: Value, written: Value
) -> Value:
    """Write a block's winners after `written` others, and return the new number."""
    taken, counts = (), tl.zeros(block[0][0].shape, tl.int32)
    for i in tl.static_range(RUN):
        taken += (reaches(block[i], *threshold),)
        counts += taken[i].to(tl.int32)
    # A 16-bit field counts each of a thread's runs, so that one scan serves them all.
    shifts = 16 * tl.arange(0, counts.shape[1])[None, :]
    packed = tl.sum(counts.to(tl.int64) << shifts, 1)
    totals = tl.sum(packed)
    before = tl.cumsum(packed, 0) - packed + totals * 0x0001000100010000
    places = written + ((before[:, None] >> shifts).to(tl.int32) & 0xFFFF)
    for i in tl.static_range(RUN):
        positions, ranks = block[i]
        if keys is not None:
            tl.store(keys + places, key_of(ranks, positions), taken[i])
        else:
            tl.store(indices + places, positions, taken[i])
            if kept is not None:
                tl.store(kept + places, score_of(ranks), taken[i])
        places += taken[i].to(tl.int32)
    return written + (totals * 0x0001000100010001 >> 48).to(tl.int32)


@triton.jit
def _select(
    rows: Rows,
    candidates: Value,
    counts: Value,
    k: Value,
    room: Value,
    indices: Value,
    kept: Value,
    keys: Value,
    PARTS: tl.constexpr,
    RUNS: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `keys`, the winners go there to be sorted."""
    wait_for_previous_kernel(PDL)
    row, k, room = tl.program_id(0).to(tl.int64), restored(k), restored(room)
    address, start, end = find_scores(rows, row)
    if candidates is None:
        source = address, start, end - start, ()
    else:
        candidates += row * (PARTS + 1 if PARTS > 1 else 1) * room
        if PARTS > 1:
            counts += row * PARTS
        source = _list_candidates(
            rows, (address, start, end), candidates, counts, k, room, PARTS, THREADS
        )
    indices += row * k
    if kept is not None:
        kept += row * k
    if keys is not None:
        keys += row * k
    block = load_block(rows, source, 0, RUNS, THREADS)
    threshold = find_threshold(rows, block, source, k, k, start, end)
    written = _write(block, threshold, indices, kept, keys, 0)
    for first in range(RUNS * THREADS * RUN, source[2], THREADS * RUN):
        more = load_block(rows, source, first, 1, THREADS)
        written = _write(more, threshold, indices, kept, keys, written)
    for first in range(written, k, THREADS):
        spare = first + tl.arange(0, THREADS)
        if keys is not None:
            tl.store(keys + spare, NO_KEY, spare < k)
        else:
            tl.store(indices + spare, -1, spare < k)
            if kept is not None:
                tl.store(kept + spare, -float("inf"), spare < k)


class Selector(NamedTuple):
    """Scratch memory for one wave of rows, which later waves use again."""

    rows_a_wave: int
    candidates: Tensor | None  # [rows, lists, room]: the row's list, and then any parts'
    counts: Tensor | None
    keys: Tensor | None  # if the result is to be sorted

    def select(
        self,
        scores: Tensor,
        lengths: Tensor | None,
        ranges: Tensor | None,
        indices: Tensor,
        kept: Tensor | None,
    ) -> None:
        count, size = scores.shape
        strides = unspecialised(scores.stride(0)), scores.stride(1)
        adjacent = tl.constexpr(scores.stride(1) == 1)
        lens = views.small_view(lengths)
        rows = Rows(scores, *strides, unspecialised(size), lens, ranges, adjacent)
        if _suits_hopper(size, indices.shape[1], scores.device):
            self._on_hopper(rows, indices, kept)
        else:
            self._portably(rows, indices, kept)
        if self.keys is not None:
            ordering.write_sorted(self.keys[:count], indices, kept)

    def _on_hopper(self, rows: Rows, indices: Tensor, kept: Tensor | None) -> None:
        (count, k), size = indices.shape, rows.scores.shape[1]
        spare = gpu_of(indices.device).multiprocessors // self.rows_a_wave
        long_rows = size > _LONGEST_UNFILTERED
        held = _CANDIDATES_HELD if long_rows else padded(size, 2048)
        busy_threads = 512 if long_rows else max(256, held // 16)
        threads = min(1024, held // 4) if spare else busy_threads
        launch(
            _hopper().select,
            (count,),
            *(rows, unspecialised(k), indices, kept, self.keys, held, long_rows),
            num_warps=threads // 32,
            num_ctas=_parts(min(_LARGEST_CLUSTER, spare // 2, size // _LEAST_IN_A_CLUSTER)),
            launch_pdl=True,
            maxnreg=64,
        )

    def _portably(self, rows: Rows, indices: Tensor, kept: Tensor | None) -> None:
        (count, k), size = indices.shape, rows.scores.shape[1]
        parts = 1 if self.counts is None else self.counts.shape[1]
        room = 0 if self.candidates is None else self.candidates.shape[2]
        given = rows, self.candidates, self.counts, unspecialised(k), unspecialised(room)
        options: dict[str, int] = {**dependent_launch(indices.device)}
        if parts > 1:
            launch(_collect_parts, (count, parts), *given, 512, num_warps=16, **options)
        # More threads finish one row sooner, but each repeats the steps of the search.
        held = padded(size, 512) if self.candidates is None else _CANDIDATES_HELD
        few_rows = self.rows_a_wave <= gpu_of(indices.device).multiprocessors
        threads = min(512, held // 4 if few_rows else max(128, held // 16))
        if self.candidates is None:
            options |= {"maxnreg": 64}
        shape = parts, held // (threads * RUN.value), threads
        results = indices, kept, self.keys
        launch(_select, (count,), *given, *results, *shape, num_warps=threads // 32, **options)


def _parts(most: int) -> int:
    """A row is shared among a power of two of programs, if there can be enough to gain by it."""
    return padded(most + 1) // 2 if most >= _LEAST_PARTS else 1


def _hopper() -> ModuleType:
    return importlib.import_module(f"{__package__}._hopper_topk")


def _suits_hopper(size: int, k: int, device: torch.device) -> bool:
    return has_gluon(gpu_of(device)) and (
        size <= _LONGEST_UNFILTERED
        or (size <= _hopper().LONGEST.value and k <= _CANDIDATES_HELD // 2)
    )


def new_selector(
    rows: int,
    size: int,
    k: int,
    sorted: bool,
    device: torch.device,
    row_bytes: int = 0,
    step: int = 1,
) -> Selector:
    """`row_bytes` is the caller's own scratch for a row. Waves are multiples of `step` rows."""
    multiprocessors = gpu_of(device).multiprocessors
    parts, room = 1, 0
    if size > _LONGEST_UNFILTERED and not _suits_hopper(size, k, device):
        parts = _parts(min(_MOST_PARTS, multiprocessors // rows, size // _LEAST_PART))
        # A sample of a very long row is coarse, and so lets more scores pass.
        room = 4 * (k + 16 * ceil_div(size, SAMPLE.value))
    lists = parts + 1 if parts > 1 else 1
    most = _WAVE_BYTES // (row_bytes + 4 * lists * room + 8 * k)
    if most > multiprocessors * step:  # so that no multiprocessor waits for the others
        step *= multiprocessors
    rows = min(rows, max(step, most - most % step))
    return Selector(
        rows,
        scratch((rows, lists, room), torch.int32, device) if room else None,
        scratch((rows, parts), torch.int32, device) if parts > 1 else None,
        scratch((rows, k), torch.int64, device) if sorted else None,
    )


def unsupported_count(k: int) -> str | None:
    return None if k <= _MOST_K else f"it selects at most {_MOST_K} positions, not {k}"


def _unsupported_reason(call: TopkCall) -> str | None:
    return first_reason(
        unsupported("scores", call.scores.dtype, (torch.float16, torch.bfloat16, torch.float32)),
        unsupported_count(call.indices.shape[1]),
    )


@kernel("topk", supports={"lengths", "sorted"}, unsupported_reason=_unsupported_reason)
def run(call: TopkCall) -> None:
    scores, indices, (rows, size) = call.scores, call.indices, call.scores.shape
    if scores.numel() == 0 or indices.numel() == 0:
        indices.fill_(-1)
        return
    lengths = None if call.lengths is None else call.lengths.reshape(-1)
    selector = new_selector(rows, size, indices.shape[1], call.sorted, call.device)
    for first in range(0, rows, selector.rows_a_wave):
        wave = slice(first, first + selector.rows_a_wave)
        selector.select(
            scores[wave], None if lengths is None else lengths[wave], None, indices[wave], None
        )
