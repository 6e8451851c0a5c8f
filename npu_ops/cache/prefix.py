"""PrefixStore."""

import fcntl
import hashlib
import json
import os
import shutil
import time
import warnings
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from npu_ops import checks
from npu_ops.cache import files
from npu_ops.cache.layout import FilePath, Layout, as_directory
from npu_ops.cache.page_table import Held
from npu_ops.cache.pool import PagedCache, as_seq
from npu_ops.checks import Integers
from npu_ops.errors import CacheFileError

_SUFFIX, _DRAFT_PREFIX = ".npu_ops-page", ".npu_ops-put-"


class OnPool(Protocol):
    @property
    def pool(self) -> PagedCache: ...


class PrefixStore:
    """A directory of cached prompts, one file for each page. Processes may share it.

    Args:
        directory: Made if it is missing.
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
        stored: list[Path] = []
        with self._locked():
            try:
                self._write_pages(ids, pool, seq, stored)
            finally:
                _mark_used(stored)
                self._evict(stored)
        return len(stored) * pool.page_size

    def restore(self, tokens: Integers, cache: PagedCache | OnPool, seq: int = 0) -> int:
        """Fill the empty `seq` with the longest stored start of `tokens`, and return its length.

        That is a whole number of pages. A damaged page ends it, with a warning, and is deleted.
        """
        pool, seq, ids = _pool_of(cache), as_seq(seq), _as_tokens(tokens)
        if pool.length(seq):
            checks.refuse("seq", "an empty sequence", f"{seq}, of {pool.length(seq)} tokens")
        restored: list[Path] = []
        try:
            for path, layout in self._pages(ids, pool._layout):
                if (rows := _read_page(path, layout)) is None:
                    break
                pool.append({name: each.to(pool.device) for name, each in rows.items()}, seq)
                restored.append(path)
        except BaseException:
            pool.free(seq)
            raise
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
                self._directory / (key + _SUFFIX),
                layout._replace(contents={"kind": "prefix", "key": key}),
            )

    def _write_pages(self, ids: Tensor, pool: PagedCache, seq: int, stored: list[Path]) -> None:
        total, pages = 0, pool._table.of(seq).pages
        for page, (path, layout) in zip(pages, self._pages(ids, pool._layout), strict=False):
            if not path.exists():
                held = {0: Held(pool.page_size, array("i", [page]))}
                # Not synced: a page that a power cut tears fails its checksum, and is a miss.
                files.write(
                    path, layout, held, pool._storage.rows, sync=False, draft_prefix=_DRAFT_PREFIX
                )
            with suppress(FileNotFoundError):
                total += path.stat().st_size
            if self._max_bytes is not None and total > self._max_bytes:
                return
            stored.append(path)

    def _evict(self, spared: list[Path]) -> None:
        for draft in self._directory.glob(_DRAFT_PREFIX + "*"):
            shutil.rmtree(draft, ignore_errors=True)  # left by a killed writer
        if self._max_bytes is None:
            return
        pages, kept = [], set(spared)
        for path in self._directory.glob("*" + _SUFFIX):
            with suppress(FileNotFoundError):
                status = path.stat()
                pages.append((path in kept, status.st_mtime_ns, status.st_size, path))
        excess = sum(page[2] for page in pages) - self._max_bytes
        for _, _, size, path in sorted(pages):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Writers take turns. Readers need no lock, since a page appears whole or not at all."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with (self._directory / ".npu_ops-lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except CacheFileError:
            raise
        except OSError as error:
            raise CacheFileError(f"cannot store a prefix in {self._directory}: {error}") from error


def _read_page(path: Path, layout: Layout) -> dict[str, Tensor] | None:
    try:
        with files.opened(path) as saved:
            if (saved.layout, saved.sequences) == (layout, {0: (layout.page_size, [0])}):
                return saved.read(0)
            cause = f"{path} holds another page"
    except CacheFileError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        cause = str(error)
    warnings.warn(f"npu_ops drops a stored page: {cause}", stacklevel=3)
    with suppress(OSError):
        path.unlink()
    return None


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
    ids = checks.as_tensor("tokens", checks.as_integers("tokens", tokens, None))
    checks.check_rank("tokens", ids, 1, "[n]")
    checks.check_kind("tokens", ids, checks.INDEX_DTYPES, ids.device)
    return ids.to("cpu", torch.int64)
