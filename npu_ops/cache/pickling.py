"""A pool as plain values, for pickle and copy. No descriptor or shared memory travels with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops.cache import files
from npu_ops.cache.group import Group, groups_of
from npu_ops.cache.layout import Layout, as_directory
from npu_ops.cache.page_table import PageTable

Piece = tuple[str, int, Tensor]  # a stream, a page's first slot, and the live rows from there


class PoolState(NamedTuple):
    """Pickles hold the fields by position."""

    layout: Layout
    table: PageTable  # this and capacity are the plain streams'
    capacity: int
    memory_budget: int | None
    spill_dir: Path | None
    # An empty tensor on each stream's device, so that torch.load's map_location moves the pool.
    placements: dict[str, Tensor]
    pieces: list[Piece]
    other_kinds: tuple[tuple[PageTable, int], ...] = ()  # the table and capacity of each
    max_rollback: int = 0


def state_of(layout: Layout, groups: Sequence[Group], max_rollback: int) -> PoolState:
    """The pieces are views of the pool."""
    plain, *others = ((group.table.copy(), group.storage.capacity) for group in groups)
    devices = {name: x for group in groups for name, x in group.storage.devices.items()}
    pieces = [
        (name, page * group.layout.page_size, group.storage.piece(name, page, count))
        for group in groups
        for page, count in _live_pieces(group.layout, group.table)
        for name in group.layout.streams
    ]
    return PoolState(
        layout,
        *plain,
        groups[0].storage.memory_budget,
        groups[0].storage.spill_dir,
        {name: torch.empty(0, device=device) for name, device in devices.items()},
        pieces,
        tuple(others),
        max_rollback,
    )


def portable(state: PoolState) -> PoolState:
    """pickle stores all the memory behind a view, and cannot load fp8. NumPy avoids both."""
    pieces = [
        (name, first, torch.from_numpy(rows.cpu().reshape(-1).view(torch.uint8).numpy()))
        for name, first, rows in state.pieces
    ]
    return state._replace(pieces=pieces)


def from_attributes(attributes: Mapping[str, Any]) -> PoolState:
    """Read a pickle from before `PoolState`, which holds the pool's own attributes."""
    layout, table, old = attributes["_layout"], attributes["_table"], vars(attributes["_storage"])
    settings, size = (old["capacity"], old["memory_budget"], old["spill_dir"]), layout.page_size
    pieces = [
        (name, page * size, rows[page * size : page * size + count])
        for page, count in _live_pieces(layout, table)
        for name, rows in old["rows"].items()
    ]
    return PoolState(layout, table, *settings, old["rows"], pieces)


def groups_from(state: PoolState) -> list[Group]:
    devices = {name: each.device for name, each in state.placements.items()}
    on_cpu = all(device.type == "cpu" for device in devices.values())
    spill_dir = as_directory("spill_dir", state.spill_dir) if state.spill_dir and on_cpu else None
    groups = groups_of(state.layout, devices, state.memory_budget, spill_dir)
    kinds = (state.table, state.capacity), *state.other_kinds
    for group, (table, capacity) in zip(groups, kinds, strict=True):
        group.table = table
        group.reserve([], capacity, groups)
        for name, first, piece in state.pieces:  # now, since the next group may renumber its pages
            if stream := group.layout.streams.get(name):
                rows = piece.view(stream.dtype).view(-1, *stream.shape)
                group.storage.put_piece(name, first // group.layout.page_size, rows)
    return groups


def _live_pieces(layout: Layout, table: PageTable) -> list[list[int]]:
    """With the rows that a pass under way has claimed."""
    sequences = [replace(x, length=max(x.length, x.claimed)) for x in table.sequences.values()]
    return files.pieces_of(sequences, layout, table.spare)
