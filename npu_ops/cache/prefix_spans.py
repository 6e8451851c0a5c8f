"""What a prefix store's files hold for a pool whose streams have options.

Each page of tokens has a file with the rows that those tokens finish. A prompt also has an ending:
the rows that its windows and states need. It can be resumed only where it has one.
"""

from collections.abc import Mapping

from torch import Tensor

from npu_ops.cache.group import Group
from npu_ops.cache.layout import Layout, Stream
from npu_ops.cache.pool import PagedCache
from npu_ops.cache.undo import UndoLog, assign

Spans = dict[Group, range]  # rows


def of_page(pool: PagedCache, end: int) -> Spans:
    """Return the rows of the page of tokens that ends here."""
    return {
        group: range(group.kind.rows_for(end - pool.page_size), group.kind.rows_for(end))
        for group in pool._groups
        if not group.kind.slides
    }


def of_ending(pool: PagedCache, end: int) -> Spans:
    """They start on a page, so that no restored page has unwritten rows."""
    sizes = {group: group.layout.page_size for group in pool._sliding}
    return {x: range(x.kind.first_needed(end) // size * size, end) for x, size in sizes.items()}


def layout_of(spans: Spans, key: str) -> Layout:
    """In the file, each stream's span is a single row. There is no file if all are empty."""
    streams = {
        name: Stream((len(span), *stream.shape), stream.dtype)
        for group, span in spans.items()
        for name, stream in group.layout.streams.items()
        if span
    }
    return Layout(streams, 1, {"kind": "prefix", "key": key})


def read(spans: Spans, seq: int) -> dict[str, Tensor]:
    return {
        name: rows[None]
        for group, span in spans.items()
        for name, rows in group.read(seq, span.start, span.stop, group.layout.streams).items()
    }


def write(
    log: UndoLog, pool: PagedCache, seq: int, spans: Spans, rows: Mapping[str, Tensor]
) -> None:
    for group, span in spans.items():
        group.claim(log, seq, group.table.of(seq).length, span.stop, span.start, pool._groups)
        own = {name: rows[name][0] for name in group.layout.streams if span}
        group.write(seq, span.start, len(span), own)
        group.table.set_length(log, seq, span.stop)


def finish(log: UndoLog, pool: PagedCache, seq: int, length: int) -> None:
    """Drop any pages beyond the ending. The sequence cannot roll back from there."""
    if pool._sliding:
        assign(log, pool._table.of(seq), "floor", length)
    pool._set_length(log, seq, length)
