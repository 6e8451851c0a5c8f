"""What a pool's pages hold."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from npu_ops._core import checks

MAX_PAGE_SIZE = 1 << 20
MAX_PAGE_BYTES = 1 << 32
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.STORED_DTYPES}

Streams = Mapping[str, tuple[Sequence[int], torch.dtype]]
FilePath = str | os.PathLike[str]


class Stream(NamedTuple):
    shape: tuple[int, ...]  # of one token's row
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout(NamedTuple):
    streams: dict[str, Stream]
    page_size: int
    # What the pool's owner says that the rows mean, as JSON values. The pool only passes it on.
    contents: dict[str, Any] | None = None

    @property
    def token_bytes(self) -> int:
        return sum(stream.row_bytes for stream in self.streams.values())

    @property
    def page_bytes(self) -> int:
        return self.token_bytes * self.page_size

    def as_json(self) -> dict[str, Any]:
        streams = [
            {"name": name, "shape": list(shape), "dtype": str(dtype).removeprefix("torch.")}
            for name, (shape, dtype) in self.streams.items()
        ]
        return {"streams": streams, "page_size": self.page_size, "contents": self.contents}


def from_json(described: dict[str, Any]) -> Layout:
    streams = {
        each["name"]: (each["shape"], DTYPES[each["dtype"]]) for each in described["streams"]
    }
    return as_layout(streams, described["page_size"])._replace(contents=described["contents"])


def as_layout(streams: Streams, page_size: int) -> Layout:
    if not isinstance(streams, Mapping) or not streams:
        checks.refuse("streams", "a dict of name: (row shape, dtype)", checks.shown(streams))
    layout = Layout(
        {name: _as_stream(name, stream) for name, stream in streams.items()},
        checks.as_size("page_size", page_size, 1, MAX_PAGE_SIZE),
    )
    checks.check_size("streams", layout.page_bytes, 1, MAX_PAGE_BYTES, "bytes a page")
    return layout


def _as_stream(name: object, stream: Any) -> Stream:
    label = f"streams[{checks.as_instance('a name in streams', name, str)!r}]"
    match stream:
        case ([*shape], dtype):
            checks.check_dtype(label, dtype, DTYPES.values())
            return Stream(tuple(checks.as_size(label, size, 1) for size in shape), dtype)
    checks.refuse(label, "(row shape, dtype)", checks.shown(stream))


def as_path(name: str, path: FilePath) -> Path:
    """Return an absolute path, which a later change of directory leaves alone."""
    try:
        if os.fspath(path):
            return Path(path).expanduser().resolve()
    except (TypeError, ValueError, RuntimeError):
        pass
    checks.refuse(name, "a path", checks.shown(path))


def as_directory(name: str, path: FilePath) -> Path:
    directory = as_path(name, path)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        checks.refuse(name, "a directory, or a place to make one", f"{directory}: {error.strerror}")
    return directory
