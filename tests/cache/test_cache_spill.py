import errno
import os
import resource
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from npu_ops import CacheFileError, CacheFull, KVCache, PagedCache
from npu_ops.bench.timing import peak_anonymous_bytes
from npu_ops.cache import storage

ROWS = torch.randn(100, 2, 64, generator=torch.Generator().manual_seed(0))


def open_files(folder, process="self"):
    found = {}
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(str(folder)):
                found[link.stat().st_ino] = link.stat()
    return list(found.values())


def blocks_taken(folder):
    return sum(each.st_blocks * 512 for each in open_files(folder))


@pytest.mark.parametrize("holes", ["roomy", "outgrown", "refused"])
def test_a_spilled_cache_gives_the_same_results(tmp_path, monkeypatch, request, holes):
    if holes == "outgrown":
        monkeypatch.setattr(storage, "_SPILL_GROWTH", 2)
        monkeypatch.setattr(storage, "_LEAST_SPILL_BYTES", 0)
    if holes == "refused":
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    modes = {"key_mode": "int8", "value_mode": "tq4", "page_size": 16}
    plain, spilling = (
        KVCache(2, 64, **modes),
        KVCache(2, 64, **modes, memory_budget=50_000, spill_dir=tmp_path),
    )
    on_disk = []
    for step in range(1, 24):
        for cache in (plain, spilling):
            cache.append(ROWS * step, ROWS - step)
        assert torch.equal(spilling.attend(ROWS[:2]), plain.attend(ROWS[:2]))
        used, memory, disk = spilling.usage()
        assert (memory, disk) == (used, 0) if used <= 50_000 else memory == 0 < used <= disk
        on_disk.append(disk)
    assert on_disk[1] == 0 < on_disk[2] < on_disk[-1] <= 1.25 * used
    assert all(map(torch.equal, spilling.read(), plain.read()))


def test_spill_files_are_private_and_go_with_the_cache(tmp_path):
    caches = [KVCache(2, 64, memory_budget=0, spill_dir=tmp_path) for _ in range(2)]
    for cache in caches:
        cache.append(ROWS, ROWS)
    files = open_files(tmp_path)
    assert [(stat.S_IMODE(each.st_mode), each.st_nlink) for each in files] == [(0o600, 0)] * 2
    assert blocks_taken(tmp_path) >= 2 * caches[0].usage().disk_bytes  # no holes to fault on
    caches[0].clear()
    assert len(open_files(tmp_path)) == 1
    del cache, caches
    assert open_files(tmp_path) == []


def test_a_pool_takes_two_descriptors_however_many_streams_it_has(tmp_path):
    streams = {str(number): ((8,), torch.int8) for number in range(244)}
    pool = PagedCache(streams, memory_budget=0, spill_dir=tmp_path)
    for _ in range(3):
        pool.extend(128)
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    assert sum(os.readlink(link).startswith(str(tmp_path)) for link in links) == 2


def test_a_kill_leaves_no_file(tmp_path):
    program = """if True:
        import sys, npu_ops
        cache = npu_ops.KVCache(2, 64, memory_budget=0, spill_dir=sys.argv[1])
        cache.pool.extend(1000)
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as child:
        child.stdout.readline()
        assert len(open_files(tmp_path, child.pid)) == 1
        child.kill()
    assert list(tmp_path.iterdir()) == []


def test_a_budget_with_no_directory():
    cache = KVCache(2, 64, page_size=100, memory_budget=2 * 51200)
    for _ in range(2):
        cache.append(ROWS, ROWS)
    with pytest.raises(CacheFull, match="needs 153600 bytes, its memory_budget is 102400"):
        cache.append(ROWS[:1], ROWS[:1])
    cache.rollback(100)
    cache.append(ROWS, ROWS, seq=5)


@pytest.mark.parametrize("blocks_that_fit", [1, 9])
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, blocks_that_fit):
    """The disk has room for the keys of one more block, but not for its values."""
    allocate = os.posix_fallocate

    def allocate_on_small_disk(descriptor, start, size):
        if blocks_taken(tmp_path) + size > blocks_that_fit * 2**17 + 2**16:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(descriptor, start, size)

    monkeypatch.setattr(os, "posix_fallocate", allocate_on_small_disk)
    cache = KVCache(2, 64, page_size=256, memory_budget=2**17, spill_dir=tmp_path)
    block = ROWS.repeat(3, 1, 1)[:256]
    for _ in range(blocks_that_fit):
        cache.append(block, -block)
    before, usage = cache.read(), cache.usage()
    with pytest.raises(CacheFileError, match="No space left") as raised:
        cache.append(ROWS, ROWS)
    assert raised.value.errno == errno.ENOSPC
    assert cache.usage() == usage
    assert usage.disk_bytes <= blocks_taken(tmp_path) < usage.disk_bytes + 2**15
    assert all(map(torch.equal, cache.read(), before))

    monkeypatch.undo()
    cache.append(ROWS, ROWS)
    assert torch.equal(cache.read()[1][:-100], before[1])


def test_a_pool_near_the_end_of_the_disk_takes_only_what_it_needs(tmp_path, monkeypatch):
    cache, allocate = (
        KVCache(2, 64, page_size=1, memory_budget=0, spill_dir=tmp_path),
        os.posix_fallocate,
    )
    cache.append(ROWS, ROWS)
    monkeypatch.setattr(
        os,
        "posix_fallocate",
        lambda fd, at, size: allocate(fd if size <= 256 else -1, at, size),
    )
    cache.append(ROWS[:1], ROWS[:1])
    assert cache.usage().disk_bytes == 101 * 512


@pytest.mark.full
def test_memory_stays_near_the_budget_through_save_and_load(tmp_path):
    room, block = (
        {"memory_budget": 20 << 20, "spill_dir": tmp_path},
        torch.ones(1024, 8, 128).bfloat16(),
    )

    def work():
        cache = KVCache(8, 128, **room)
        for _ in range(50):
            cache.append(block, block)
        cache.rollback(cache.length(), [(1, cache.length() - 1)])
        cache.save(tmp_path / "saved")
        cache.clear()
        assert (KVCache.load(tmp_path / "saved", **room).attend(block[:1]) == 1).all()

    assert peak_anonymous_bytes(work) < (20 + 64) << 20
    (tmp_path / "saved").unlink()
