"""What a pool's pages hold."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from npu_ops._core import checks
from npu_ops.formats import packed

MAX_PAGE_SIZE = 1 << 20
MAX_PAGE_BYTES = 1 << 32
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.STORED_DTYPES}
_STATE_PAGE_SIZE = 16  # a fork copies a page of state when it next writes, and the rows are wide
_PACKED_DTYPES = torch.uint8, torch.int8, torch.float8_e4m3fn

FilePath = str | os.PathLike[str]


class Kind(NamedTuple):
    """Which rows a stream keeps. Streams of one kind share their block table."""

    ratio: int = 1
    window: int | None = None
    state_groups: int | None = None

    @property
    def slides(self) -> bool:
        """Whether old rows are dropped."""
        return self.window is not None or self.state_groups is not None

    @property
    def tokens_a_row(self) -> int:
        return 1 if self.state_groups else self.ratio

    def rows_for(self, tokens: int) -> int:
        return tokens // self.tokens_a_row

    def first_needed(self, tokens: int) -> int:
        """Return the first row that a sequence of this many tokens needs."""
        if self.state_groups:
            return max(0, (tokens // self.ratio + 1 - self.state_groups) * self.ratio)
        return 0 if self.window is None else max(0, tokens - self.window)


PLAIN = Kind()


class Stream(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: torch.dtype
    kind: Kind = PLAIN
    format: str | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def options(self) -> dict[str, Any]:
        """As they were declared, without the defaults."""
        named = zip(Kind._fields, self.kind, PLAIN, strict=True)
        given = {name: value for name, value, default in named if value != default}
        return given if self.format is None else given | {"format": self.format}

    @property
    def scales_from(self) -> int | None:
        """Where a row's scales start, if a page holds them apart, after all its rows."""
        format = packed.FORMATS[self.format] if self.format else None
        return format.scales.start if format and format.scales_last else None


_Shape = Sequence[int]
Streams = Mapping[
    str, tuple[_Shape, torch.dtype] | tuple[_Shape, torch.dtype, Mapping[str, Any]] | Stream
]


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

    @property
    def with_options(self) -> list[str]:
        """The streams that are more than a row for every token."""
        return [name for name, stream in self.streams.items() if stream.options]

    def by_kind(self) -> dict[Kind, "Layout"]:
        """The plain streams come first, even if there are none: their table holds the lengths."""
        kinds: dict[Kind, dict[str, Stream]] = {PLAIN: {}}
        for name, stream in self.streams.items():
            kinds.setdefault(stream.kind, {})[name] = stream
        return {kind: Layout(x, self._page_size_for(kind, x)) for kind, x in kinds.items()}

    def as_json(self) -> dict[str, Any]:
        streams = [
            {"name": name, "shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}
            | ({"options": x.options} if x.options else {})
            for name, x in self.streams.items()
        ]
        return {"streams": streams, "page_size": self.page_size, "contents": self.contents}

    def _page_size_for(self, kind: Kind, streams: dict[str, Stream]) -> int:
        if not streams:
            return checks.MAX_KEYS
        return min(self.page_size, _STATE_PAGE_SIZE) if kind.state_groups else self.page_size


def from_json(described: dict[str, Any]) -> Layout:
    streams = {
        each["name"]: (each["shape"], DTYPES[each["dtype"]], each.get("options", {}))
        for each in described["streams"]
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
        case Stream():
            return _as_stream(name, (stream.shape, stream.dtype, stream.options))
        case ([*shape], dtype):
            checks.check_dtype(label, dtype, DTYPES.values())
            return Stream(tuple(checks.as_size(label, size, 1) for size in shape), dtype)
        case (shape, dtype, {**options}):
            return _with_options(label, _as_stream(name, (shape, dtype)), options)
    checks.refuse(label, "(row shape, dtype), and perhaps a dict of options", checks.shown(stream))


def _with_options(label: str, stream: Stream, options: dict[Any, Any]) -> Stream:
    limits = {"ratio": checks.MAX_RATIO, "window": checks.MAX_KEYS, "state_groups": 2}
    names = [*limits, "format"]
    options = {checks.as_choice(f"an option of {label}", x, names): y for x, y in options.items()}
    sizes = {
        option: checks.as_size(f"{label}'s {option}", options[option], 1, most)
        for option, most in limits.items()
        if options.get(option) is not None
    }
    kind, format = Kind(**sizes), options.get("format")
    if kind.window is not None and (kind.ratio != 1 or kind.state_groups):
        checks.refuse(label, "a window with no ratio and no state_groups", options)
    if kind.state_groups and (stream.dtype != torch.float32 or len(stream.shape) != 1):
        checks.refuse(label, "float32 rows of shape [2 * C], for a state", stream[:2])
    if format is not None:
        format = checks.as_choice(f"{label}'s format", format, packed.FORMATS)
        if stream.shape != (shape := (1, packed.FORMATS[format].row_bytes)):
            checks.refuse(label, f"rows of shape {list(shape)}, for {format}", list(stream.shape))
        checks.check_dtype(label, stream.dtype, _PACKED_DTYPES)
    return stream._replace(kind=kind, format=format)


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
