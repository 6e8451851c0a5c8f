"""The saved cache's format; docs/reference/cache-files.md describes it."""

import hashlib
import itertools
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache import drafts
from npu_ops.cache import layout as layouts
from npu_ops.cache.group import Group
from npu_ops.cache.layout import Kind, Layout, Stream
from npu_ops.cache.page_table import Held
from npu_ops.errors import CacheFileError

FORMAT = "npu_ops.cache"
_VERSIONS = 1, 2  # the second adds streams with options
PAGE_SUFFIX = ".npu_ops-page"
SAVE_PREFIX, PUT_PREFIX = ".npu_ops-save-", ".npu_ops-put-"  # of the folders that hold drafts
MAX_SEQ = (1 << 63) - 1
_PIECE_BYTES = 16 << 20


class SavedKind(NamedTuple):
    """The streams of one kind. The file numbers their pages from 0."""

    sequences: dict[int, Held]
    pages: int
    pieces: list[int]  # the first page of each


class Saved(NamedTuple):
    """A file that has passed every check."""

    layout: Layout
    max_rollback: int
    kinds: list[SavedKind]  # as `Layout.by_kind` orders them
    read: Callable[[str, int], Tensor]  # a stream's piece


def write(path: Path, layout: Layout, groups: Sequence[Group], max_rollback: int) -> None:
    """Save every sequence's live rows, straight from the pool."""
    numbers, tensors = {name: index for index, name in enumerate(layout.streams)}, {}
    held = dict(sorted(groups[0].table.sequences.items()))
    tables: dict[int, list[list[int]]] = {seq: [] for seq in held}
    for group in (group for group in groups if group.layout.streams):
        sequences = {seq: group.saved(seq, x.floor) for seq, x in held.items()}
        in_use = sorted({page for x in sequences.values() for page in x.pages[x.dropped :]})
        pages = {page: number for number, page in enumerate(in_use)}
        for first, count in pieces_of(sequences.values(), group.layout):
            for name in group.layout.streams:
                tensors[f"{numbers[name]}.{pages[first]}"] = group.storage.piece(name, first, count)
        for seq, x in sequences.items():
            tables[seq].append([pages[page] for page in x.pages[x.dropped :]])

    version, listed = _version_for(layout), []
    for seq, x in held.items():
        own = (
            {"pages": tables[seq][0]} if version == 1 else {"floor": x.floor, "tables": tables[seq]}
        )
        listed.append({"seq": seq, "length": x.length} | own)
    settings = {} if version == 1 else {"max_rollback": max_rollback}
    _write(path, layout, settings | {"sequences": listed}, tensors, SAVE_PREFIX, sync=True)


def write_page(path: Path, layout: Layout, rows: Mapping[str, Tensor]) -> None:
    """Save one whole page. It is not synced: if a power cut tears it, its checksum fails."""
    listed = [{"seq": 0, "length": layout.page_size, "pages": [0]}]
    tensors = {f"{index}.0": rows[name] for index, name in enumerate(layout.streams)}
    _write(path, layout, {"sequences": listed}, tensors, PUT_PREFIX, sync=False)


def fill(groups: Sequence[Group], saved: Saved) -> None:
    """Put a file's sequences into an empty pool of its layout."""
    for group, (sequences, pages, pieces) in zip(groups, saved.kinds, strict=True):
        group.reserve([], group.table.spare + pages, groups)
        table, storage = group.table, group.storage
        for page in pieces:
            for name in group.layout.streams:
                storage.put_piece(name, table.spare + page, saved.read(name, page))
        for seq, held in sequences.items():
            own = array("i", [table.spare + page for page in held.pages])
            table.put([], seq, replace(held, pages=own))


def _version_for(layout: Layout) -> int:
    return 2 if layout.with_options else 1


def _write(
    path: Path,
    layout: Layout,
    rest: dict[str, Any],
    tensors: dict[str, Tensor],
    draft_prefix: str,
    sync: bool,
) -> None:
    config, version = json.dumps(layout.as_json() | rest), str(_version_for(layout))
    checksum = _checksum(config, list(tensors), tensors.__getitem__)
    metadata = {"format": FORMAT, "version": version, "config": config, "sha256": checksum}
    try:
        drafts.replace(path, lambda draft: save_file(tensors, draft, metadata), draft_prefix, sync)
    except (OSError, SafetensorError) as error:
        raise failure(f"cannot save a cache to {path}", error) from error


def failure(what: str, cause: Exception) -> CacheFileError:
    error = CacheFileError(f"{what}: {cause}")
    error.errno = getattr(cause, "errno", None)
    return error


@contextmanager
def opened(path: Path) -> Iterator[Saved]:
    with _reading(path):
        path.open("rb").close()  # safetensors calls every file that it cannot open missing
        # Not mapped: a file that shrank meanwhile would be a bus fault.
        file: Any = safe_open(path, "pt", backend="pread")
    with file:
        with _reading(path):
            layout, max_rollback, kinds = _checked(file)
        numbers = {name: index for index, name in enumerate(layout.streams)}

        def read(name: str, piece: int) -> Tensor:
            with _reading(path):
                tensor: Tensor = file.get_tensor(f"{numbers[name]}.{piece}")
                return tensor

        yield Saved(layout, max_rollback, kinds, read)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(f"cannot load {path}", error) from error
    except SafetensorError as error:
        cause = f"it is truncated, damaged or not a safetensors file ({error})"
        raise CacheFileError(f"cannot load {path}: {cause}") from error
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CacheFileError(f"cannot load {path}: its header is damaged ({error!r})") from error


def _checked(file: Any) -> tuple[Layout, int, list[SavedKind]]:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise OSError("it is a safetensors file, but not an npu_ops cache")
    if (version := int(metadata["version"])) not in _VERSIONS:
        how = "newer than" if version > max(_VERSIONS) else "unknown to"
        raise OSError(f"its format version {version} is {how} this npu_ops, which reads 1 and 2")
    tensors: dict[tuple[int, int], tuple[torch.Size, torch.dtype]] = {}

    def noted(name: str) -> Tensor:
        tensor: Tensor = file.get_tensor(name)
        index, _, page = name.partition(".")
        tensors[int(index), int(page)] = tensor.shape, tensor.dtype
        return tensor

    if _checksum(metadata["config"], file.keys(), noted) != metadata["sha256"]:
        raise OSError("its checksum is wrong, so it is damaged")

    config = json.loads(metadata["config"])
    layout, listed, max_rollback = layouts.from_json(config), config["sequences"], 0
    if version != _version_for(layout):
        raise ValueError(f"its streams do not suit version {version}")
    if version == 1:
        listed = [each | {"floor": 0, "tables": [each["pages"]]} for each in listed]
    else:
        max_rollback = checks.as_size("max_rollback", config["max_rollback"], 0, checks.MAX_KEYS)

    kinds, places = [], itertools.count()
    for kind, own in layout.by_kind().items():
        sequences = _listed_sequences(listed, kind, own, next(places) if own.streams else None)
        streams = {i: x for i, x in enumerate(layout.streams.values()) if x.kind == kind}
        kinds.append(_checked_kind(sequences, streams, own.page_size, tensors))
    slides = any(stream.kind.slides for stream in layout.streams.values())
    for seq, held in kinds[0].sequences.items():
        if held.floor and not slides:
            raise ValueError(f"sequence {seq} has a floor, but no window or state")
    return layout, max_rollback, kinds


def _checked_kind(
    sequences: dict[int, Held],
    streams: dict[int, Stream],
    size: int,
    tensors: dict[tuple[int, int], tuple[torch.Size, torch.dtype]],
) -> SavedKind:
    if not streams:
        return SavedKind(sequences, len(sequences), [])
    pieces = sorted({page for index, page in tensors if index in streams})
    stored: dict[int, int] = {}
    for first in pieces:
        count = tensors[min(streams), first][0][0]
        for index, stream in streams.items():
            if tensors[index, first] != ((count, *stream.shape), stream.dtype):
                raise ValueError(f"tensor {index}.{first} does not suit its stream")
        if first != len(stored):
            raise ValueError(f"a piece starts at page {first}, and not {len(stored)}")
        stored |= {first + i // size: min(size, count - i) for i in range(0, count, size)}
    if stored != _rows_filled(sequences.values(), size):
        raise ValueError("the sequences do not match the stored rows")
    return SavedKind(sequences, len(stored), pieces)


def _listed_sequences(
    listed: list[dict[str, Any]], kind: Kind, layout: Layout, place: int | None
) -> dict[int, Held]:
    """`place` is the kind's among a sequence's tables. With no streams, it has none."""
    sequences: dict[int, Held] = {}
    started = 0
    for each in listed:
        seq = checks.as_size("seq", each["seq"], 0, MAX_SEQ)
        length = checks.as_size("length", each["length"], 0, checks.MAX_KEYS)
        floor, rows = checks.as_size("floor", each["floor"], 0, length), kind.rows_for(length)
        dropped = kind.first_needed(floor) // layout.page_size
        pages = [started] * bool(length) if place is None else each["tables"][place]
        if seq in sequences or dropped + len(pages) != -(-rows // layout.page_size):
            raise ValueError(f"sequence {seq} is repeated, or its pages do not suit its length")
        own = array("i", [checks.as_size("a page", page) for page in pages])
        sequences[seq] = Held(rows, array("i", [-1]) * dropped + own, 0, dropped, floor)
        started += bool(length)
    return sequences


def _rows_filled(sequences: Iterable[Held], page_size: int) -> dict[int, int]:
    """Return, for each page in use, how many of its first rows some sequence holds."""
    filled: dict[int, int] = {}
    for held in sequences:
        for entry, page in enumerate(held.pages[held.dropped :], held.dropped):
            filled[page] = max(filled.get(page, 0), min(page_size, held.length - entry * page_size))
    return filled


def pieces_of(sequences: Iterable[Held], layout: Layout, spare: int = 0) -> list[list[int]]:
    """Return [first page, rows] for each run of consecutive live rows, cut to a modest size."""
    pieces: list[list[int]] = []
    size, most = layout.page_size, _PIECE_BYTES // max(1, layout.token_bytes)
    for page, rows in sorted(_rows_filled(sequences, size).items()):
        if page < spare:
            continue
        if pieces and pieces[-1][0] * size + pieces[-1][1] == page * size and pieces[-1][1] < most:
            pieces[-1][1] += rows
        else:
            pieces.append([page, rows])
    return pieces


def _checksum(config: str, names: list[str], tensor: Callable[[str], Tensor]) -> str:
    digest = hashlib.sha256(config.encode())
    for name in sorted(names):
        digest.update(name.encode())
        digest.update(tensor(name).cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
