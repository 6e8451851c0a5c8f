"""Exact top-k on Hopper, in one launch and with no scratch memory.

The steps are those of topk.py, but in shared memory. A long row's candidates are marked in a
bitmap, by a cluster of programs if there are few rows, and thresholds come from histograms.
An *entry* is a position, counted from the row's start, and its rank. Each thread holds a few.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton import _threads as threads
from npu_ops.backends.triton._gluon import barrier, wait_for_previous_kernel
from npu_ops.backends.triton._threads import WARP
from npu_ops.backends.triton.indexer.ordering import NO_KEY, key_of
from npu_ops.backends.triton.indexer.ranks import (
    INT32_MAX,
    NO_RANK,
    Rows,
    find_scores,
    load_scores,
    rank_of,
    ranks_of,
    score_of,
)
from npu_ops.backends.triton.indexer.threshold import reaches
from npu_ops.backends.triton.numbers import widened
from npu_ops.backends.triton.views import Value, restored

LONGEST = gl.constexpr(176 << 10)  # its bitmap fills what is left of 48 KiB
_DIGIT, _BINS = gl.constexpr(11), gl.constexpr(2048)
_POSITION_SHIFT = gl.constexpr(13)  # moves a position into a rank's first two digits
_GROUPS, _MOST_IN_A_GROUP, _RUN = gl.constexpr(1024), gl.constexpr(8), gl.constexpr(8)
_SAMPLED_ONE_IN, _SAMPLED_ATTEMPTS = gl.constexpr(16), gl.constexpr(3)
_WORDS_AT_ONCE = gl.constexpr(16)


class _Shared(NamedTuple):
    histogram: Value  # zeros between searches, and a last bin for the ranks outside them
    totals: Value  # one for each warp
    chosen: Value  # a bin, the entries before it, and those in it


@gluon.jit
def _sum_of_earlier_warps(shared: _Shared, own: Value) -> Value:
    """Also return the sum of all. A barrier must come between two calls."""
    warp, lane = threads.warp(), threads.lane()
    threads.write(shared.totals, warp, own, lane == 0)
    barrier()
    totals = threads.read(shared.totals, lane)
    earlier = threads.warp_sum(gl.where(lane < warp, totals, 0))
    return earlier, threads.warp_sum(gl.where(lane < gl.num_warps(), totals, 0))


@gluon.jit
def _find_bin(shared: _Shared, wanted: Value) -> Value:
    """Return what `chosen` holds for the bin of the wanted-th entry, and clear the histogram."""
    each: gl.constexpr = _BINS // (WARP * gl.num_warps())
    first, lane, own = threads.warp() * WARP * each, threads.lane(), 0
    barrier()
    for i in gl.static_range(each):
        own += threads.read(shared.histogram, first + i * WARP + lane)
    in_warp = threads.warp_sum(own)
    before, _ = _sum_of_earlier_warps(shared, in_warp)
    if (before < wanted) & (wanted <= before + in_warp):
        counts, own = (), 0
        for i in gl.static_range(each):  # in order this time, at the cost of bank conflicts
            counts += (threads.read(shared.histogram, first + lane * each + i),)
            own += counts[i]
        before += threads.sum_of_earlier_lanes(own)
        for i in gl.static_range(each):
            here = (before < wanted) & (wanted <= before + counts[i])
            found = first + lane * each + i, before, counts[i], counts[i]
            threads.write_four(shared.chosen, 0, found, here)
            before += counts[i]
        threads.warp_barrier()  # lanes clear each other's bins
    for i in gl.static_range(each):
        threads.write(shared.histogram, first + i * WARP + lane, 0)
    barrier()
    chosen = shared.chosen
    return threads.read(chosen, 0), threads.read(chosen, 1), threads.read(chosen, 2)


@gluon.jit
def _entry(rows: Rows, address: Value, position: Value, real: Value) -> Value:
    scores = load_scores(rows, address, gl.where(real, position, 0))
    return position, ranks_of(rows, scores, real)


@gluon.jit
def _tally(shared: _Shared, entry: Value, tie: Value, digit: Value) -> None:
    position, rank = entry
    high, shift = digit
    if tie is not None:
        rank = gl.where(rank == tie, INT32_MAX - (position << _POSITION_SHIFT), NO_RANK)
    index = (high - rank).to(gl.uint32) >> shift.to(gl.uint32)
    threads.increment(shared.histogram, gl.minimum(index, _BINS).to(gl.int32))


@gluon.jit
def _search(
    shared: _Shared, rows: Rows, entries: Value, span: Value, tie: Value, least: Value, most: Value
) -> Value:
    """Return a rank that `least` entries reach, how many do, and how many are known to pass it.

    It takes a digit at a time, and stops once no more than `most` reach it. With `tie`, only the
    entries of that rank count, in order of position. With `span`, it reads a whole row's entries.
    """
    high, left = gl.cast(INT32_MAX, gl.int32), gl.cast(32, gl.int32)
    above, reach = gl.cast(0, gl.int32), gl.cast(INT32_MAX, gl.int32)
    while (left > 0) & (reach > most):
        shift = gl.maximum(left - _DIGIT, 0)
        digit = high, shift
        for i in gl.static_range(len(entries)):
            _tally(shared, entries[i], tie, digit)
        if span is not None:
            for position in range(threads.index(), span[1], WARP * gl.num_warps()):
                _tally(shared, _entry(rows, span[0], position, True), tie, digit)
        index, before, inside = _find_bin(shared, least - above)
        high, left = high - (index << shift), shift
        above, reach = above + before, above + before + inside
    return high - ((1 << left) - 1), reach, above


@gluon.jit
def _find_threshold(
    shared: _Shared, rows: Rows, entries: Value, span: Value, least: Value, most: Value
) -> Value:
    """As in threshold.py. There are at least `least` entries, counting those with no rank."""
    rank, reach, above = _search(shared, rows, entries, span, None, least, most)
    last_tie = gl.cast(INT32_MAX, gl.int32)
    if (reach > most) & (rank > NO_RANK):
        low, _, _ = _search(shared, rows, entries, span, rank, least - above, most - above)
        last_tie = INT32_MAX - low >> _POSITION_SHIFT
    return gl.maximum(rank, NO_RANK + 1), last_tie


@gluon.jit
def _sample(rows: Rows, span: Value, k: Value) -> Value:
    """Return the best entry of each group of samples, and how many of those should pass.

    A group's samples lie far apart. For independent scores, it is rare that fewer than k then pass.
    """
    address, size = span
    in_a_group = gl.minimum(gl.cdiv(size, _GROUPS * _SAMPLED_ONE_IN), _MOST_IN_A_GROUP)
    apart, entries = size // in_a_group, ()
    stride = apart // (_GROUPS // _RUN)
    for first in gl.static_range(0, _GROUPS, WARP * gl.num_warps()):
        run = (first + threads.index()) // _RUN
        jitter = ((run * run * 633) & 1023) * (stride - _RUN + 1) >> 10  # against periodic scores
        nearest = run * stride + jitter + threads.index() % _RUN
        best, found = -float("inf"), nearest
        for i in gl.static_range(_MOST_IN_A_GROUP):
            position = nearest + gl.minimum(i, in_a_group - 1) * apart
            score = widened(load_scores(rows, address, position))
            best, found = gl.maximum(best, score), gl.where(score > best, position, found)
        entries += ((found, rank_of(best)),)
    expected = (k * in_a_group).to(gl.float32) * _GROUPS / size.to(gl.float32)
    return entries, (expected + 4 * gl.sqrt(expected) + 5).to(gl.int32)


@gluon.jit
def _mark_blocks(
    bitmap: Value, rows: Rows, span: Value, threshold: Value, part: Value, parts: Value
) -> Value:
    """Mark whole blocks, and return where they end. A block takes all of its ties, or none."""
    address, size = span
    rank, last_tie = threshold
    warp, lane = threads.warp(), threads.lane()
    block: gl.constexpr = WARP * _WORDS_AT_ONCE
    end = size // block * block
    for first in range((warp * parts + part) * block, end, gl.num_warps() * parts * block):
        floor, scores = score_of(gl.where(first <= last_tie, rank, rank + 1)), ()
        own = address + (first + lane).to(gl.int64) * rows.item_stride
        for i in gl.static_range(_WORDS_AT_ONCE):
            scores += (load_scores(rows, own, gl.cast(i * WARP, gl.int32)),)
        for i in gl.static_range(0, _WORDS_AT_ONCE, 4):
            words = ()
            for j in gl.static_range(4):
                words += (threads.ballot(widened(scores[i + j]) >= floor),)
            threads.write_four(bitmap, (first >> 5) + i, words, lane == 0, TO_FIRST=True)
    return end


@gluon.jit
def _mark_rest(bitmap: Value, rows: Rows, span: Value, threshold: Value, start: Value) -> None:
    address, size = span
    warp, lane = threads.warp(), threads.lane()
    for first in range(start + warp * WARP, size, gl.num_warps() * WARP):
        entry = _entry(rows, address, first + lane, first + lane < size)
        threads.write(bitmap, first >> 5, threads.ballot(reaches(entry, *threshold)), lane == 0)


@gluon.jit
def _list_marked(shared: _Shared, bitmap: Value, size: Value, listed: Value, room: Value) -> Value:
    """Return the number of marks. If there is room, list their positions in rising order."""
    words = gl.cdiv(size, WARP)
    each = gl.cdiv(words, WARP * gl.num_warps())
    first, own = threads.index() * each, 0
    last = gl.minimum(first + each, words)
    for word in range(first, last):
        own += threads.count_bits(threads.read(bitmap, word))
    place, found = _sum_of_earlier_warps(shared, threads.warp_sum(own))
    if found <= room:
        place += threads.sum_of_earlier_lanes(own) + own
        for word in range(last - 1, first - 1, -1):
            bits = threads.read(bitmap, word)
            while bits != 0:
                bit, place = threads.highest_bit(bits), place - 1
                threads.write(listed, place, word * WARP + bit)
                bits ^= 1 << bit
    barrier()
    return found


@gluon.jit
def _list_candidates(
    shared: _Shared, rows: Rows, span: Value, k: Value, part: Value, listed: Value, room: Value
) -> Value:
    """Return how many there are. The rest of a cluster only helps with the first attempt."""
    bitmap, size = threads.shared_words(LONGEST // WARP), span[1]
    sample, wanted = _sample(rows, span, k)
    found, attempt, searching = 0, 0, gl.cast(True, gl.int1)
    while searching:
        marked, parts = 0, gl.where(attempt == 0, gl.num_ctas(), 1)
        if attempt < _SAMPLED_ATTEMPTS:
            threshold = _find_threshold(shared, rows, sample, None, wanted, wanted + 4)
            marked = _mark_blocks(bitmap, rows, span, threshold, part, parts)
        else:
            threshold = _find_threshold(shared, rows, (), span, k, room)
        _mark_rest(bitmap, rows, span, threshold, gl.where(part == 0, marked, size))
        if parts > 1:
            threads.cluster_barrier("release")
        else:
            barrier()
        if part == 0:
            found = _list_marked(shared, bitmap, size, listed, room)
        searching = (part == 0) & (attempt < _SAMPLED_ATTEMPTS) & ((found < k) | (found > room))
        if searching:
            wanted = gl.minimum(wanted * ((k + room) // 2) // (found + 1) + 1, _GROUPS)
        attempt += 1
    return found


@gluon.jit
def _store(results: Value, place: Value, position: Value, rank: Value, mask: Value) -> None:
    """With no rank, it stores padding."""
    indices, kept, keys = results
    if keys is not None:
        threads.store(keys + place, NO_KEY if rank is None else key_of(rank, position), mask)
    else:
        threads.store(indices + place, position, mask)
        if kept is not None:
            threads.store(kept + place, -float("inf") if rank is None else score_of(rank), mask)


@gluon.jit
def _write(
    shared: _Shared, entries: Value, threshold: Value, start: Value, results: Value, k: Value
) -> None:
    ballots, in_warp, own_bit = (), 0, 1 << threads.lane()
    for i in gl.static_range(len(entries)):
        ballots += (threads.ballot(reaches(entries[i], *threshold)),)
        in_warp += threads.count_bits(ballots[i])
    place, written = _sum_of_earlier_warps(shared, in_warp)
    for i in gl.static_range(len(entries)):
        own = place + threads.count_bits(ballots[i] & own_bit - 1)
        _store(results, own, start + entries[i][0], entries[i][1], ballots[i] & own_bit != 0)
        place += threads.count_bits(ballots[i])
    for spare in range(written + threads.index(), k, WARP * gl.num_warps()):
        _store(results, spare, -1, None, True)


@gluon.jit
def select(
    rows: Rows,
    k: Value,
    indices: Value,
    kept: Value,
    keys: Value,
    HELD: gl.constexpr,
    LONG_ROWS: gl.constexpr,
) -> None:
    """With `keys`, the winners go there to be sorted. A row is long if it is longer than HELD."""
    shared = _Shared(
        threads.shared_words(_BINS + 1), threads.shared_words(WARP), threads.shared_words(4)
    )
    count_of_threads: gl.constexpr = WARP * gl.num_warps()
    for first in gl.static_range(0, _BINS, count_of_threads):
        threads.write(shared.histogram, first + threads.index(), 0)
    part = gl.cast(0, gl.int32)
    if gl.num_ctas() > 1:
        part = threads.place_in_cluster()
        threads.cluster_barrier("relaxed")  # the first program must start before it is written to
    barrier()
    wait_for_previous_kernel()
    row, k = gl.program_id(0).to(gl.int64), restored(k)
    address, start, end = find_scores(rows, row)
    address, size = address + start.to(gl.int64) * rows.item_stride, end - start
    count = size
    if LONG_ROWS:
        listed = threads.shared_words(HELD)
        if size > HELD:
            count = _list_candidates(shared, rows, (address, size), k, part, listed, HELD)
    if part == 0:
        each: gl.constexpr = HELD // count_of_threads
        entries, own = (), threads.warp() * WARP * each + threads.lane()
        for i in gl.static_range(each):
            position = own + i * WARP
            if LONG_ROWS:
                position = gl.where(size > HELD, threads.read(listed, position), position)
            entries += (_entry(rows, address, position, own + i * WARP < count),)
        threshold = gl.cast(NO_RANK + 1, gl.int32), gl.cast(INT32_MAX, gl.int32)
        if count > k:
            threshold = _find_threshold(shared, rows, entries, None, k, k)
        if kept is not None:
            kept += row * k
        if keys is not None:
            keys += row * k
        _write(shared, entries, threshold, start, (indices + row * k, kept, keys), k)
