"""PrefixStore: prompts' pages on disk, found again by their tokens."""

import fcntl
import hashlib
import json
import os
import time
import warnings
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops.cache import files
from npu_ops.cache.layout import FilePath, Layout, as_directory
from npu_ops.cache.page_table import Held
from npu_ops.cache.pool import PagedCache, as_seq
from npu_ops.cache.undo import UndoLog, atomically
from npu_ops.errors import CacheFileError


class OnPool(Protocol):
    @property
    def pool(self) -> PagedCache: ...


class PrefixStore:
    """A directory of cached prompts, one file for each page. Processes may share it.

    Args:
        directory: AllocatedOutputs if it is missing.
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

        Raises:
            CacheFileError: If a page cannot be written. Those before it stay stored.
        """
        pool, seq, ids = _pool_of(cache), as_seq(seq), _as_tokens(tokens)
        if len(ids) > pool.length(seq):
            checks.refuse(
                "tokens", f"at most the {pool.length(seq)} that seq {seq} holds", len(ids)
            )
        from npu_ops.cache import prefix_index  # here, since a Python may be built without SQLite

        seen: list[Path] = []
        stored: list[Path] = []
        with self._locked():
            changed = self._directory.stat().st_mtime_ns
            try:
                total = 0
                for path in self._store_pages(ids, pool, seq):
                    seen.append(path)
                    total += path.stat().st_size
                    if self._max_bytes is not None and total > self._max_bytes:
                        break
                    stored.append(path)
            finally:
                _mark_used(stored)
                prefix_index.update(self._directory, changed, seen, stored, self._max_bytes)
        return len(stored) * pool.page_size

    def restore(self, tokens: Integers, cache: PagedCache | OnPool, seq: int = 0) -> int:
        """Fill the empty `seq` with the longest stored start of `tokens`, and return its length.

        That is a whole number of pages. A page that is damaged or cannot be opened ends it, with a
        warning, and a damaged one is deleted.
        """
        pool, seq, ids = _pool_of(cache), as_seq(seq), _as_tokens(tokens)
        if pool.length(seq):
            checks.refuse("seq", "an empty sequence", f"{seq}, of {pool.length(seq)} tokens")
        return atomically(self._restore, ids, pool, seq)

    def _restore(self, log: UndoLog, ids: Tensor, pool: PagedCache, seq: int) -> int:
        restored: list[Path] = []
        for path, layout in self._pages(ids, pool._layout):
            try:
                rows = _read_page(path, layout)
            except CacheFileError as error:
                _give_up_on(path, error)
                break
            pool._append(log, seq, pool.page_size, rows, "tokens")
            restored.append(path)
        _mark_used(restored)
        return pool.length(seq)

    def _pages(self, ids: Tensor, layout: Layout) -> Iterator[tuple[Path, Layout]]:
        """Yield each page's file, named for all tokens up to its end, and its layout."""
        digest = hashlib.sha256(json.dumps([self._identity, layout.as_json()]).encode())
        numbers, size = ids.numpy(), layout.page_size
        for end in range(size, len(ids) + 1, size):
            digest.update(numbers[end - size : end].astype("<i8").tobytes())
            key = digest.hexdigest()
            yield (
                self._directory / (key + files.PAGE_SUFFIX),
                layout._replace(contents={"kind": "prefix", "key": key}),
            )

    def _store_pages(self, ids: Tensor, pool: PagedCache, seq: int) -> Iterator[Path]:
        """Yield each page's file, once it is known to be whole."""
        pages, rows = pool._table.of(seq).pages, pool._storage.rows
        for page, (path, layout) in zip(pages, self._pages(ids, pool._layout), strict=False):
            try:
                _read_page(path, layout)
            except CacheFileError:
                held = {0: Held(pool.page_size, array("i", [page]))}
                # Not synced: a page that a power cut tears fails its checksum, and is a miss.
                files.write(path, layout, held, rows, sync=False, draft_prefix=files.PUT_PREFIX)
            yield path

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


def _read_page(path: Path, layout: Layout) -> dict[str, Tensor]:
    with files.opened(path) as saved:
        if (saved.layout, saved.sequences) != (layout, {0: (layout.page_size, [0])}):
            raise CacheFileError(f"{path} holds another page")
        return saved.read(0)


def _give_up_on(path: Path, error: CacheFileError) -> None:
    if isinstance(error.__cause__, FileNotFoundError):
        return
    if error.errno is not None:  # the system's refusal says nothing about the contents
        warnings.warn(f"npu_ops skips a stored page: {error}", stacklevel=5)
        return
    warnings.warn(f"npu_ops drops a stored page: {error}", stacklevel=5)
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
