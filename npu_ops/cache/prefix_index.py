"""The sizes and ages of a prefix store's pages, so that `put` need not list the directory.

The pages are the truth. The index is built again from them if it is missing or damaged, or if
anything else has added or removed a file.
"""

import os
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from npu_ops.cache import drafts
from npu_ops.cache.files import PAGE_SUFFIX, PUT_PREFIX

_NAME = ".npu_ops-index"
_SETTINGS = "PRAGMA page_size = 512; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
_TABLES = """
    CREATE TABLE pages (name TEXT PRIMARY KEY, size, used) WITHOUT ROWID;
    CREATE INDEX oldest ON pages (used);
    CREATE TABLE store (total, changed);
    INSERT INTO store VALUES (0, NULL);
"""


def update(
    directory: Path,
    changed: int,
    written: Iterable[Path],
    spared: Collection[Path],
    most: int | None,
) -> None:
    """Note the pages that were written, and evict down to `most` bytes. Hold the writers' lock.

    `changed` is the directory's modification time from before they were written.
    """
    try:
        with closing(_Index(directory)) as index:
            if index.changed() == changed:
                return index.finish(written, spared, most)
    except sqlite3.Error:
        pass
    (directory / _NAME).unlink(missing_ok=True)
    drafts.remove_abandoned(directory, PUT_PREFIX)
    try:
        with closing(_Index(directory)) as index:
            index.create()
            return index.finish(directory.glob("*" + PAGE_SUFFIX), spared, most)
    except sqlite3.Error as error:
        raise OSError(f"cannot write {_NAME}: {error}") from error


class _Index:
    def __init__(self, directory: Path) -> None:
        self._directory, self._total = directory, 0
        # The store's lock stands in for SQLite's, and a rebuild for its journal.
        self._database = sqlite3.connect((directory / _NAME).as_uri() + "?nolock=1", uri=True)
        self.close = self._database.close

    def create(self) -> None:
        self._database.executescript(_SETTINGS + _TABLES)

    def changed(self) -> int | None:
        self._database.executescript(_SETTINGS)
        row = self._database.execute("SELECT total, changed FROM store").fetchone()
        self._total, changed = row or (0, None)
        return changed

    def finish(self, pages: Iterable[Path], spared: Collection[Path], most: int | None) -> None:
        for path in pages:
            self._refresh(path)
        if most is not None:
            self._evict({path.name for path in spared}, most)
        # Timestamps are coarse. Set back a little, it differs from that of any later change.
        status = self._directory.stat()
        with suppress(OSError):  # only the owner may
            os.utime(self._directory, ns=(status.st_atime_ns, status.st_mtime_ns - 1))
        summary = self._total, self._directory.stat().st_mtime_ns
        self._database.execute("UPDATE store SET total = ?, changed = ?", summary)
        self._database.commit()

    def _evict(self, spared: set[str], most: int) -> None:
        oldest = "SELECT name, used FROM pages ORDER BY used LIMIT 1 OFFSET ?"
        skipped = 0
        while self._total > most and (row := self._database.execute(oldest, [skipped]).fetchone()):
            name, used = row
            if Path(name).name != name or not name.endswith(PAGE_SUFFIX):
                raise sqlite3.DatabaseError(f"{name!r} is not a page")
            if self._refresh(path := self._directory / name) != used:
                continue  # `restore` has used it since: readers touch only the page
            if name in spared:  # only if another page's time is in the future
                skipped += 1
            else:
                path.unlink(missing_ok=True)
                self._refresh(path)

    def _refresh(self, path: Path) -> int | None:
        """Make a page's entry agree with its file, and return its last use if it exists."""
        run, name = self._database.execute, [path.name]
        [old_size] = run("SELECT size FROM pages WHERE name = ?", name).fetchone() or [0]
        self._total -= old_size
        try:
            status = path.stat()
        except FileNotFoundError:
            run("DELETE FROM pages WHERE name = ?", name)
            return None
        self._total += status.st_size
        run("REPLACE INTO pages VALUES (?, ?, ?)", [*name, status.st_size, status.st_mtime_ns])
        return status.st_mtime_ns
