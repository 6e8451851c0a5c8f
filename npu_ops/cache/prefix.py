"""PrefixStore: prompts' pages on disk, found again by their tokens."""

import fcntl
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops.cache import files, prefix_spans
from npu_ops.cache.layout import FilePath, Layout, as_directory
from npu_ops.cache.pool import PagedCache, as_seq
from npu_ops.cache.undo import UndoLog, atomically
from npu_ops.errors import CacheFileError


class OnPool(Protocol):
    @property
    def pool(self) -> PagedCache: ...


class PrefixStore:
    """A directory of cached prompts, one file for each page. Processes may share it.

    Args:
        directory: It is created if it is missing.
        identity: Names all that the rows depend on besides the tokens: the model, its revision,
            any adapter, and the layer if each has a cache of its own. Only its hash is stored.
        max_bytes: The most that the directory's pages may take, under all identities. `put` evicts
            the least recently used.
    """

    def __init__(self, directory: FilePath, identity: str, *, max_bytes: int | None = None) -> None:
        self._identity = checks.as_instance("identity", identity, str)
        if max_bytes is not None:
            max_bytes = checks.as_size("max_bytes", max_bytes, 0, 1 << 63)
        self._max_bytes = max_bytes
        self._directory = as_directory("directory", directory)

    def put(self, tokens: Integers, cache: PagedCache | OnPool, seq: int = 0) -> int:
        """Store the whole pages of `tokens`, with which `seq` starts. Return the tokens stored.

        A cache with a window or a state is stored to be resumed at exactly that length.

        Raises:
            ParametersInvalid: If such a cache could no longer roll back to that length.
            CacheFileError: If a page cannot be written. Those before it stay stored.
        """
        pool, seq, ids = _pool_of(cache), as_seq(seq), _as_tokens(tokens)
        if len(ids) > pool.length(seq):
            checks.refuse(
                "tokens", f"at most the {pool.length(seq)} that seq {seq} holds", len(ids)
            )
        pool._check_reach("tokens", seq, len(ids) - len(ids) % pool.page_size)
        from npu_ops.cache import prefix_index  # here, since a Python may be built without SQLite

        seen: list[Path] = []
        stored: list[Path] = []
        with self._locked():
            changed = self._directory.stat().st_mtime_ns
            try:
                total = length = 0
                for path, resumes_at in self._store_pages(ids, pool, seq):
                    if path is not None:
                        seen.append(path)
                        total += path.stat().st_size
                        if self._max_bytes is not None and total > self._max_bytes:
                            break
                        stored.append(path)
                    length = max(length, resumes_at)
            finally:
                _mark_used(stored)
                prefix_index.update(self._directory, changed, seen, stored, self._max_bytes)
        return length

    def restore(self, tokens: Integers, cache: PagedCache | OnPool, seq: int = 0) -> int:
        """Fill the empty `seq` with the longest stored start of `tokens`, and return its length.

        That is a whole number of pages. A page that is damaged or cannot be opened ends it, with a
        warning, and a damaged one is deleted.
        """
        pool, seq, ids = _pool_of(cache), as_seq(seq), _as_tokens(tokens)
        if pool.length(seq):
            checks.refuse("seq", "an empty sequence", f"{seq}, of {pool.length(seq)} tokens")
        restore = self._restore_spans if pool._layout.with_options else self._restore
        return atomically(restore, ids, pool, seq)

    def _restore(self, log: UndoLog, ids: Tensor, pool: PagedCache, seq: int) -> int:
        restored: list[Path] = []
        for _, key in self._keys(ids, pool._layout):
            if (rows := self._rows(key, _page_layout(pool, key), restored)) is None:
                break
            pool._append(log, seq, pool.page_size, rows, "tokens")
        _mark_used(restored)
        return pool.length(seq)

    def _restore_spans(self, log: UndoLog, ids: Tensor, pool: PagedCache, seq: int) -> int:
        restored: list[Path] = []

        def can_end(end: int, key: str) -> bool:
            needs_file = any(prefix_spans.of_ending(pool, end).values())
            return not needs_file or os.path.lexists(self._path(_ending_key(key)))

        keys, whole, length = list(self._keys(ids, pool._layout)), [], 0
        while keys and not can_end(*keys[-1]):
            keys.pop()
        for end, key in keys:
            spans = prefix_spans.of_page(pool, end)
            if (rows := self._rows(key, prefix_spans.layout_of(spans, key), restored)) is None:
                break
            prefix_spans.write(log, pool, seq, spans, rows)
            whole.append((end, _ending_key(key)))
        for end, key in reversed(whole):
            spans = prefix_spans.of_ending(pool, end)
            if (rows := self._rows(key, prefix_spans.layout_of(spans, key), restored)) is not None:
                prefix_spans.write(log, pool, seq, spans, rows)
                length = end
                break
        prefix_spans.finish(log, pool, seq, length)
        _mark_used(restored)
        return length

    def _rows(self, key: str, layout: Layout, used: list[Path]) -> dict[str, Tensor] | None:
        """Return a file's rows and note its use, unless it is missing or cannot be read."""
        if not layout.streams:
            return {}
        try:
            rows = _read_page(path := self._path(key), layout)
        except CacheFileError as error:
            _give_up_on(path, error)
            return None
        used.append(path)
        return rows

    def _keys(self, ids: Tensor, layout: Layout) -> Iterator[tuple[int, str]]:
        """Yield where each page ends, and a hash of all the tokens up to there."""
        digest = hashlib.sha256(json.dumps([self._identity, layout.as_json()]).encode())
        numbers, size = ids.numpy(), layout.page_size
        for end in range(size, len(ids) + 1, size):
            digest.update(numbers[end - size : end].astype("<i8").tobytes())
            yield end, digest.hexdigest()

    def _path(self, key: str) -> Path:
        return self._directory / (key + files.PAGE_SUFFIX)

    def _store_pages(
        self, ids: Tensor, pool: PagedCache, seq: int
    ) -> Iterator[tuple[Path | None, int]]:
        """Yield each file once it is known to be whole, and the tokens that it lets us resume."""
        size, names = pool.page_size, pool._layout.streams
        for end, key in self._keys(ids, pool._layout):
            if not pool._layout.with_options:
                rows = partial(pool._read, seq, end - size, end, names)
                yield self._store(key, _page_layout(pool, key), rows), end
                continue
            page, ending = prefix_spans.of_page(pool, end), prefix_spans.of_ending(pool, end)
            yield self._store_spans(key, page, seq), 0 if any(ending.values()) else end
            if end + size > len(ids):
                yield self._store_spans(_ending_key(key), ending, seq), end

    def _store_spans(self, key: str, spans: prefix_spans.Spans, seq: int) -> Path | None:
        """Spans with no rows need no file."""
        layout, rows = prefix_spans.layout_of(spans, key), partial(prefix_spans.read, spans, seq)
        return self._store(key, layout, rows) if layout.streams else None

    def _store(self, key: str, layout: Layout, rows: Callable[[], dict[str, Tensor]]) -> Path:
        try:
            _read_page(path := self._path(key), layout)
        except CacheFileError:
            files.write_page(path, layout, rows())
        return path

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Writers take turns. Readers need no lock, since a page appears whole or not at all."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with (self._directory / ".npu_ops-lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    yield
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # a process forked meanwhile has it open too
        except CacheFileError:
            raise
        except OSError as error:
            raise files.failure(f"cannot store a prefix in {self._directory}", error) from error


def _page_layout(pool: PagedCache, key: str) -> Layout:
    return pool._layout._replace(contents={"kind": "prefix", "key": key})


def _ending_key(key: str) -> str:
    return hashlib.sha256(f"{key} ending".encode()).hexdigest()


def _read_page(path: Path, layout: Layout) -> dict[str, Tensor]:
    with files.opened(path) as saved:
        held = {seq: (x.length, list(x.pages)) for seq, x in saved.kinds[0].sequences.items()}
        if (saved.layout, held) != (layout, {0: (layout.page_size, [0])}):
            raise CacheFileError(f"{path} holds another page")
        return {name: saved.read(name, 0) for name in layout.streams}


def _give_up_on(path: Path, error: CacheFileError) -> None:
    if isinstance(error.__cause__, FileNotFoundError):
        return
    if error.errno is not None:  # the system's refusal says nothing about the contents
        warnings.warn(f"npu_ops skips a stored page: {error}", stacklevel=6)
        return
    warnings.warn(f"npu_ops drops a stored page: {error}", stacklevel=6)
    with suppress(OSError):
        path.unlink()


def _mark_used(pages: list[Path]) -> None:
    """A page is of no use without those before it, so it is made a little older."""
    now = time.time_ns()
    for place, path in enumerate(pages):
        with suppress(OSError):  # evicted meanwhile, or the store is read-only
            os.utime(path, ns=(now - place, now - place))


def _pool_of(cache: PagedCache | OnPool) -> PagedCache:
    pool = getattr(cache, "pool", cache)
    if not isinstance(pool, PagedCache):
        checks.refuse(
            "cache", "a PagedCache, or a cache that has one as `pool`", checks.shown(cache)
        )
    return pool


def _as_tokens(tokens: Integers) -> Tensor:
    ids = checks.as_integers("tokens", tokens)
    checks.check_rank("tokens", ids, 1, "[n]")
    checks.check_kind("tokens", ids, checks.INDEX_DTYPES, ids.device)
    return ids.to("cpu", torch.int64)
