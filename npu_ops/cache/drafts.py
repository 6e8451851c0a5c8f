"""Replaces a file in one step, and clears away what killed writers left behind."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def replace(path: Path, write: Callable[[Path], None], prefix: str, sync: bool) -> None:
    """Have `write` make a draft, in a folder named `prefix`* beside `path`, and rename it."""
    while not _replace_once(path, write, prefix, sync):
        pass
    if sync:
        _sync(path.parent)


def remove_abandoned(directory: Path, prefix: str) -> None:
    """Remove each draft folder whose lock is free. Locks go when their process does."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(prefix) and entry.is_dir(follow_symlinks=False):
                with suppress(OSError), Path(entry.path, "lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(entry.path)


def _replace_once(path: Path, write: Callable[[Path], None], prefix: str, sync: bool) -> bool:
    """Return False if another process took the new folder for an abandoned one."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
    try:
        try:
            lock = (folder / "lock").open("x")
        except (FileNotFoundError, FileExistsError):
            return False
        with lock:
            with suppress(OSError):  # where there are no locks, nothing is removed either
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "lock").exists():
                return False
            write(draft := folder / "draft")
            if sync:
                _sync(draft)
            draft.replace(path)
        return True
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
