"""A pool as plain values, for pickle and copy. No descriptor or shared memory travels with it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops.cache import files
from npu_ops.cache.layout import Layout, as_directory
from npu_ops.cache.page_table import Held, PageTable
from npu_ops.cache.storage import Storage


class PoolState(NamedTuple):
    layout: Layout
    table: PageTable
    capacity: int
    memory_budget: int | None
    spill_dir: Path | None
    # An empty tensor on each stream's device, so that torch.load's map_location moves the pool.
    placements: dict[str, Tensor]
    pieces: list[tuple[str, int, Tensor]]  # a stream, a first slot, and the live rows from there


def state_of(layout: Layout, table: PageTable, storage: Storage) -> PoolState:
    """The pieces are views of the pool."""
    table = table.copy()
    return PoolState(
        layout,
        table,
        storage.capacity,
        storage.memory_budget,
        storage.spill_dir,
        {name: torch.empty(0, device=device) for name, device in storage.devices.items()},
        list(_live_rows(layout, table, storage.rows)),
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
    settings = old["capacity"], old["memory_budget"], old["spill_dir"]
    return PoolState(
        layout, table, *settings, old["rows"], list(_live_rows(layout, table, old["rows"]))
    )


def storage_from(state: PoolState) -> Storage:
    devices = {name: each.device for name, each in state.placements.items()}
    on_cpu = all(device.type == "cpu" for device in devices.values())
    spill_dir = as_directory("spill_dir", state.spill_dir) if state.spill_dir and on_cpu else None
    storage = Storage(state.layout, devices, state.memory_budget, spill_dir)
    storage.reserve([], state.capacity)
    for name, first, piece in state.pieces:
        shape, dtype = state.layout.streams[name]
        rows = piece.view(dtype).view(-1, *shape)
        storage.rows[name][first : first + len(rows)] = rows
    return storage


def _live_rows(
    layout: Layout, table: PageTable, rows: Mapping[str, Tensor]
) -> Iterator[tuple[str, int, Tensor]]:
    sequences = {seq: Held(max(x.length, x.claimed), x.pages) for seq, x in table.sequences.items()}
    for page, count in files.pieces_of(sequences, layout):
        first = page * layout.page_size
        yield from ((name, first, each[first : first + count]) for name, each in rows.items())
