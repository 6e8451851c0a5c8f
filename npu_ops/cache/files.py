"""The saved cache's format; docs/reference/cache-files.md describes it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache import drafts
from npu_ops.cache import layout as layouts
from npu_ops.cache.layout import Layout
from npu_ops.cache.page_table import Held
from npu_ops.errors import CacheFileError

FORMAT, VERSION = "npu_ops.cache", 1
PAGE_SUFFIX = ".npu_ops-page"
SAVE_PREFIX, PUT_PREFIX = ".npu_ops-save-", ".npu_ops-put-"  # of the folders that hold drafts
MAX_SEQ = (1 << 63) - 1
_PIECE_BYTES = 16 << 20

Sequences = dict[int, tuple[int, list[int]]]  # seq: (length, pages)


class Saved(NamedTuple):
    """A file that has passed every check."""

    layout: Layout
    sequences: Sequences
    pages: int
    pieces: list[int]  # the first page of each
    read: Callable[[int], dict[str, Tensor]]  # a piece's rows


def write(
    path: Path,
    layout: Layout,
    sequences: Mapping[int, Held],
    rows: Mapping[str, Tensor],
    *,
    sync: bool = True,
    draft_prefix: str = SAVE_PREFIX,
) -> None:
    """Save the live rows of `sequences`, straight from `rows`, which are [slots, ...]."""
    size = layout.page_size
    in_use = sorted({page for held in sequences.values() for page in held.pages})
    numbers = {page: number for number, page in enumerate(in_use)}
    tensors = {
        f"{index}.{numbers[first]}": rows[name][first * size : first * size + count]
        for first, count in pieces_of(sequences, layout)
        for index, name in enumerate(layout.streams)
    }
    listed = [
        {"seq": seq, "length": held.length, "pages": [numbers[page] for page in held.pages]}
        for seq, held in sorted(sequences.items())
    ]
    config = json.dumps(layout.as_json() | {"sequences": listed})
    checksum = _checksum(config, list(tensors), tensors.__getitem__)
    metadata = {"format": FORMAT, "version": str(VERSION), "config": config, "sha256": checksum}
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
            layout, sequences, pages, pieces = _checked(file)

        def read(piece: int) -> dict[str, Tensor]:
            with _reading(path):
                return {
                    name: file.get_tensor(f"{i}.{piece}") for i, name in enumerate(layout.streams)
                }

        yield Saved(layout, sequences, pages, pieces, read)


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


def _checked(file: Any) -> tuple[Layout, Sequences, int, list[int]]:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise OSError("it is a safetensors file, but not an npu_ops cache")
    if (version := int(metadata["version"])) != VERSION:
        kind = "newer than" if version > VERSION else "unknown to"
        raise OSError(f"its format version {version} is {kind} this npu_ops, which reads {VERSION}")
    kinds: dict[str, tuple[torch.Size, torch.dtype]] = {}

    def noted(name: str) -> Tensor:
        tensor: Tensor = file.get_tensor(name)
        kinds[name] = tensor.shape, tensor.dtype
        return tensor

    if _checksum(metadata["config"], file.keys(), noted) != metadata["sha256"]:
        raise OSError("its checksum is wrong, so it is damaged")

    config = json.loads(metadata["config"])
    layout = layouts.from_json(config)
    size, sequences = layout.page_size, _listed_sequences(config["sequences"], layout.page_size)
    filled = _rows_filled(sequences, size)
    pieces = sorted({int(name.partition(".")[2]) for name in kinds})
    stored: dict[int, int] = {}
    for first in pieces:
        count = kinds[f"0.{first}"][0][0]
        for index, stream in enumerate(layout.streams.values()):
            if kinds[f"{index}.{first}"] != ((count, *stream.shape), stream.dtype):
                raise ValueError(f"tensor {index}.{first} does not suit its stream")
        if first != len(stored):
            raise ValueError(f"a piece starts at page {first}, and not {len(stored)}")
        stored |= {first + i // size: min(size, count - i) for i in range(0, count, size)}
    if stored != filled:
        raise ValueError("the sequences do not match the stored rows")
    return layout, sequences, len(stored), pieces


def _listed_sequences(listed: list[dict[str, Any]], page_size: int) -> Sequences:
    sequences: Sequences = {}
    for each in listed:
        seq = checks.as_size("seq", each["seq"], 0, MAX_SEQ)
        length = checks.as_size("length", each["length"], 0, checks.MAX_KEYS)
        if seq in sequences or len(each["pages"]) != -(-length // page_size):
            raise ValueError(f"sequence {seq} is repeated, or its pages do not suit its length")
        sequences[seq] = length, [checks.as_size("a page", page) for page in each["pages"]]
    return sequences


def _rows_filled(sequences: Sequences, page_size: int) -> dict[int, int]:
    """Return, for each page in use, how many of its first rows some sequence holds."""
    filled: dict[int, int] = {}
    for length, pages in sequences.values():
        for entry, page in enumerate(pages):
            filled[page] = max(filled.get(page, 0), min(page_size, length - entry * page_size))
    return filled


def pieces_of(sequences: Mapping[int, Held], layout: Layout) -> list[list[int]]:
    """Return [first page, rows] for each run of consecutive live rows, cut to a modest size."""
    pieces: list[list[int]] = []
    size, most = layout.page_size, _PIECE_BYTES // layout.token_bytes
    filled = _rows_filled({seq: (x.length, list(x.pages)) for seq, x in sequences.items()}, size)
    for page, rows in sorted(filled.items()):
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
