import errno
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from npu_ops import CacheFileError, CacheFull, KVCache, PagedCache, PrefixStore
from npu_ops.cache import files

from support.oracles import kv_cache as oracle

# Written by format version 1, and never to be written again.
DATA = Path(__file__).parents[1] / "data"
VERSION_1 = DATA / "kv_cache_v1.safetensors"
KEYS = (torch.arange(6 * 2 * 40) * 37 % 101 / 16 - 3).view(6, 2, 40)


def test_a_version_1_file_opens_whole():
    cache = KVCache.load(VERSION_1)
    assert cache.pool.seqs == [0, 1, 7]
    assert cache.pool.block_table([0, 1]).tolist() == [[0, 1], [0, 2]]
    for seq, tokens in {0: [0, 1, 2, 3, 4, 5], 1: [0, 1, 2, 3, 5], 7: []}.items():
        key, value = cache.read(seq)
        assert torch.equal(key, oracle.through(KEYS, "int8")[1].half()[tokens])
        assert torch.equal(value, oracle.through(-KEYS, "tq3")[1].half()[tokens])
    assert cache.fork() == 8


def test_a_version_1_prefix_store_opens(tmp_path):
    folder = shutil.copytree(DATA / "prefix_store_v1", tmp_path / "store")
    cache = KVCache(2, 40, key_mode="tq4", page_size=4)
    assert PrefixStore(folder, "a model").restore(range(10, 16), cache) == 4
    key, value = cache.read()
    assert torch.equal(key, oracle.through(KEYS[:4], "tq4")[1].bfloat16())
    assert torch.equal(value, -KEYS[:4].bfloat16())


@pytest.mark.parametrize("tokens", [0, 1000])
def test_save_and_load_in_many_pieces(tmp_path, monkeypatch, tokens):
    monkeypatch.setattr(files, "_PIECE_BYTES", 5000)
    cache, path = KVCache(2, 40, key_mode="tq4", page_size=16), tmp_path / "a cache $(é)"
    cache.append(*torch.randn(2, tokens, 2, 40))
    cache.save(str(path))
    PagedCache.load(path).save(path)  # a plain pool passes the modes on
    assert list(tmp_path.iterdir()) == [path]
    assert all(map(torch.equal, KVCache.load(path).read(), cache.read()))


def test_dropped_rows_are_not_saved(tmp_path):
    pool = PagedCache({"text": ((6,), torch.uint8)}, page_size=4)
    for seq, word in enumerate([b"secret", b"public", b"secret"]):
        pool.append({"text": torch.tensor([list(word)] * 2, dtype=torch.uint8)}, min(seq, 1))
    pool.free(0)
    pool.rollback(2, seq=1)
    pool.save(tmp_path / "pool")
    saved = (tmp_path / "pool").read_bytes()
    assert (saved.count(b"public"), saved.count(b"secret")) == (2, 0)


def test_every_truncation_and_flipped_bit_is_refused(tmp_path):
    pool, path = PagedCache({"row": ((2,), torch.int16)}, page_size=2), tmp_path / "pool"
    pool.append({"row": torch.ones(3, 2, dtype=torch.int16)})
    pool.save(path)
    whole = path.read_bytes()
    number = int.from_bytes(whole, "little")
    flipped = [(number ^ 1 << bit).to_bytes(len(whole), "little") for bit in range(8 * len(whole))]
    for damaged in [whole[:size] for size in range(len(whole))] + flipped + [whole + b"\0"]:
        path.unlink()
        path.write_bytes(damaged)
        with pytest.raises(CacheFileError):
            PagedCache.load(path)


def rewritten(path, metadata=None, config=None, tensors=None):
    """The fixture with some changes, and a checksum that agrees with them."""
    with safe_open(VERSION_1, "pt") as file:
        old, tensors = file.metadata(), file.get_tensors() | (tensors or {})
    text = json.dumps(json.loads(old["config"]) | (config or {}))
    hashed = text.encode() + b"".join(
        name.encode() + tensors[name].numpy().tobytes() for name in sorted(tensors)
    )
    new = {"config": text, "sha256": hashlib.sha256(hashed).hexdigest()}
    save_file(tensors, path, old | new | (metadata or {}))
    return path


def test_the_checksum_is_the_documented_one(tmp_path):
    assert KVCache.load(rewritten(tmp_path / "same")).length() == 6


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"version": "3"}}, "version 3 is newer than this npu_ops"),
        ({"metadata": {"version": "2"}}, "do not suit version 2"),
        ({"metadata": {"format": "pt"}}, "not an npu_ops cache"),
        ({"metadata": {"sha256": "0"}}, "checksum is wrong"),
        ({"config": {"page_size": 2**40}}, "page_size: expected 1 to"),
        ({"config": {"sequences": [{"seq": 0, "length": 2**60, "pages": [0]}]}}, "length: "),
        (
            {"config": {"sequences": [{"seq": 0, "length": 2**27, "pages": [0]}]}},
            "do not suit its length",
        ),
        (
            {"config": {"sequences": [{"seq": 0, "length": 1, "pages": [2**30]}]}},
            "do not match the stored rows",
        ),
        (
            {"config": {"streams": [{"name": "key", "shape": [2**29], "dtype": "uint8"}]}},
            "does not suit its stream",
        ),
        ({"tensors": {"0.1000000000": torch.ones(1, 2, 48).byte()}}, "header is damaged"),
        ({"config": {"contents": None}}, "holds a PagedCache, but not a KVCache"),
        ({"config": {"contents": {"kind": "KVCache", "head_dim": 8}}}, "not a KVCache"),
    ],
)
def test_the_cause_is_named(tmp_path, changes, cause):
    with pytest.raises(CacheFileError, match=cause):
        KVCache.load(rewritten(tmp_path / "cache", **changes))


def test_files_that_are_no_cache(tmp_path):
    header = json.dumps(
        {"x": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}
    ).encode()
    (tmp_path / "huge tensor").write_bytes(len(header).to_bytes(8, "little") + header)
    (tmp_path / "huge header").write_bytes((2**60).to_bytes(8, "little") + header)
    (tmp_path / "folder").mkdir()
    torch.save(torch.ones(3), tmp_path / "pickle")
    save_file({"weight": torch.ones(3)}, tmp_path / "weights")
    for path in [*tmp_path.iterdir(), tmp_path / "missing"]:
        with pytest.raises(CacheFileError, match=f"cannot load .*{path.name}: "):
            PagedCache.load(path)


def test_load_keeps_to_a_budget():
    with pytest.raises(CacheFull):
        KVCache.load(VERSION_1, memory_budget=100)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    cache, path = KVCache.load(VERSION_1), tmp_path / "cache"
    cache.save(path)
    cache.pool.extend(1000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(CacheFileError, match=r"cannot save .*too large"):
            cache.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert KVCache.load(path).length() == 6
    with pytest.raises(CacheFileError, match="No such file"):
        cache.save(tmp_path / "missing" / "cache")


@pytest.mark.full
def test_a_kill_during_save_leaves_a_whole_file(tmp_path):
    """While the writer is stopped, the disk holds what a kill would leave."""
    program = """if True:
        import itertools, sys, torch, npu_ops
        pool = npu_ops.PagedCache({"row": ((256,), torch.int32)})
        for number in itertools.count():
            pool.free(0)
            pool.append({"row": torch.full((2000, 256), number, dtype=torch.int32)})
            pool.save(sys.argv[1])
            if number == 0:
                print(flush=True)
    """
    path, versions = tmp_path / "pool", set()
    with subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            for stop in range(5000):
                child.send_signal(signal.SIGCONT)
                time.sleep(stop % 7 / 3000)
                child.send_signal(signal.SIGSTOP)
                os.waitpid(child.pid, os.WUNTRACED)
                rows = PagedCache.load(path).read()["row"]
                assert rows.shape == (2000, 256)
                assert rows.min() == rows.max()
                versions.add(int(rows.max()))
                if stop > 50 and len(versions) > 3:
                    break
        finally:
            child.kill()
    assert len(versions) > 3
    assert PagedCache.load(path).length() == 2000
    PagedCache.load(path).save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_save_removes_abandoned_drafts_and_no_others(tmp_path, monkeypatch):
    cache, real = KVCache.load(VERSION_1), files.save_file
    (abandoned := tmp_path / ".npu_ops-save-x").mkdir()
    (abandoned / "draft").write_bytes(b"half a cache")

    def save_with_another_meanwhile(*arguments):
        real(*arguments)
        monkeypatch.undo()
        cache.save(tmp_path / "second")

    monkeypatch.setattr(files, "save_file", save_with_another_meanwhile)
    cache.save(tmp_path / "first")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


def test_save_syncs_the_whole_draft_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "cache", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), path.exists())))
    KVCache.load(VERSION_1).save(path)
    (draft, renamed_first), (folder, renamed_last) = synced
    assert (draft.st_ino, draft.st_size) == (path.stat().st_ino, path.stat().st_size)
    assert (folder.st_ino, renamed_first, renamed_last) == (tmp_path.stat().st_ino, False, True)


def test_a_file_that_cannot_be_opened_is_not_called_missing(tmp_path):
    cache, store = KVCache.load(VERSION_1), PrefixStore(tmp_path, "model")
    store.put(range(4), cache)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(CacheFileError, match="Too many open files") as raised:
            KVCache.load(VERSION_1)
        with pytest.warns(UserWarning, match="skips a stored page: .*Too many open files"):
            assert store.restore(range(4), cache, seq=9) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.errno == errno.EMFILE
    assert store.restore(range(4), cache, seq=9) == 4
    with pytest.raises(CacheFileError, match="Is a directory"):
        KVCache.load(tmp_path)
