import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from npu_ops import CacheFileError, CacheFull, KVCache, PagedCache, ParametersInvalid, PrefixStore


def pool_of(tokens=(), **options):
    """Each row depends on all tokens so far, as a model's would."""
    pool = PagedCache({"sum": ((), torch.int64)}, **{"page_size": 4} | options)
    pool.append({"sum": torch.tensor(tokens, dtype=torch.int64).cumsum(0)})
    return pool


def put(store, tokens):
    return store.put(tokens, pool_of(tokens))


def restored(store, tokens):
    count = store.restore(tokens, pool := pool_of(), seq=3)
    assert torch.equal(pool.read(3)["sum"], pool_of(tokens[:count]).read()["sum"])
    return count


def pages_in(folder):
    """From the first of a prompt's to its last."""
    return sorted(folder.glob("*-page"), key=lambda path: -path.stat().st_mtime_ns)


A, B, C = ([first, *range(13)] for first in (100, 200, 300))


def test_the_longest_prefix_in_whole_pages(tmp_path):
    store = PrefixStore(tmp_path / "new" / "store", "model")
    assert (restored(store, A), put(store, A), put(store, [])) == (0, 12, 0)
    assert [restored(store, tokens) for tokens in (A + A, A[:11], A[:3], [], B)] == [12, 8, 0, 0, 0]
    assert restored(store, [*A[:5], -1, *A[6:]]) == 4
    assert store.restore(torch.tensor(A, dtype=torch.int32), pool_of()) == 12


def test_prompts_share_their_common_pages(tmp_path):
    store = PrefixStore(tmp_path, "model")
    for tokens in (A, A[:8] + B[:4], A):
        put(store, tokens)
    assert len(pages_in(tmp_path)) == 4


def test_another_identity_or_format_is_a_miss(tmp_path):
    cache, store = KVCache(1, 32, key_mode="tq4", page_size=4), PrefixStore(tmp_path, "one")
    cache.append(*torch.randn(2, 14, 1, 32))
    store.put(A, cache)
    assert PrefixStore(tmp_path, "other").restore(A, cache, seq=1) == 0
    assert store.restore(A, KVCache(1, 32, key_mode="tq3", page_size=4)) == 0
    assert store.restore(A, KVCache(1, 32, key_mode="tq4", page_size=2)) == 0
    assert store.restore(A, cache, seq=1) == 12
    assert torch.equal(cache.read(1)[0], cache.read()[0][:12])

    # These two have rows of the same shape and dtype.
    int8, tq4 = (KVCache(1, 10, key_mode=mode, page_size=4) for mode in ("int8", "tq4"))
    int8.append(*torch.randn(2, 14, 1, 10))
    assert (store.put(A, int8), store.restore(A, tq4)) == (12, 0)


@pytest.mark.parametrize(
    "identity", ["../../escape", "/etc/x", "org/model", "a\0b", "\ud800", "x" * 5000]
)
def test_an_identity_never_becomes_a_path(tmp_path, identity):
    store = PrefixStore(folder := tmp_path / "a" / "b", identity)
    assert put(store, A) == restored(store, A) == 12
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {folder}


def test_the_least_recently_used_tails_go_first(tmp_path):
    put(PrefixStore(tmp_path, "model"), A)
    (tmp_path / "notes.txt").write_text("not ours")
    page = pages_in(tmp_path)[0].stat().st_size
    store = PrefixStore(tmp_path, "model", max_bytes=7 * page)
    put(store, B)
    restored(store, A)
    put(store, C)
    assert [restored(store, tokens) for tokens in (A, B, C)] == [12, 4, 12]
    assert put(store, A * 9) == restored(store, A * 9) == 28
    assert len(pages_in(tmp_path)) == 7
    assert put(PrefixStore(tmp_path, "other", max_bytes=0), A) == len(pages_in(tmp_path)) == 0
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped"])
def test_a_damaged_page_is_a_miss_until_it_is_put_again(tmp_path, damage):
    put(store := PrefixStore(tmp_path, "model"), A)
    _, second, third = pages_in(tmp_path)
    whole = second.read_bytes()
    second.write_bytes(
        {
            "cut": whole[: len(whole) // 2],
            "flipped": whole[:-1] + b"\1",
            "swapped": third.read_bytes(),
        }[damage]
    )
    with pytest.warns(UserWarning, match="drops a stored page"):
        assert restored(store, A) == 4
    assert restored(store, A) == 4
    assert put(store, A) == restored(store, A) == 12


def test_put_mends_every_damaged_page(tmp_path):
    put(store := PrefixStore(tmp_path, "model", max_bytes=1 << 20), A)
    first, second, third = pages_in(tmp_path)
    first.write_bytes(third.read_bytes())
    second.write_bytes(second.read_bytes()[:-1] + b"\1")
    third.write_bytes(b"")
    assert put(store, A) == restored(store, A) == 12


@pytest.mark.parametrize("room", [None, 1000, 1], ids=["no limit", "roomy", "full"])
def test_the_work_of_a_put_does_not_grow_with_the_store(tmp_path, monkeypatch, room):
    calls, counts = [], []

    def counted(real, path, *rest, **options):
        calls.append((real.__name__, str(path)))
        return real(path, *rest, **options)

    for pages in (10, 300):
        put(PrefixStore(folder := tmp_path / str(pages), "model"), [7] * 4 * pages)
        size = sum(path.stat().st_size for path in pages_in(folder))
        store = PrefixStore(folder, "model", max_bytes=room and room * size)
        with monkeypatch.context() as patched:
            for name in ("stat", "scandir", "listdir"):
                patched.setattr(os, name, partial(counted, getattr(os, name)))
            assert put(store, A) == 12
        assert not {("scandir", str(folder)), ("listdir", str(folder))} & set(calls)
        assert len(pages_in(folder)) == pages + 3 * (room != 1)
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "event", ["index damaged", "index deleted", "pages added", "pages deleted"]
)
def test_the_limit_holds_whatever_else_changes_the_directory(tmp_path, event):
    put(PrefixStore(other := tmp_path / "other", "model"), B)
    page, folder = pages_in(other)[0].stat().st_size, tmp_path / "store"
    put(store := PrefixStore(folder, "model", max_bytes=4 * page), A)
    if event == "index damaged":
        (folder / ".npu_ops-index").write_bytes(b"junk" * 1000)
    elif event == "index deleted":
        (folder / ".npu_ops-index").unlink()
    elif event == "pages added":
        for path in pages_in(other):
            path.rename(folder / path.name)
    else:
        for path in pages_in(folder)[:2]:
            path.unlink()
    assert put(store, C) == restored(store, C) == 12
    assert len(pages_in(folder)) == 4


def test_a_killed_writers_draft_is_cleared(tmp_path):
    (draft := tmp_path / ".npu_ops-put-123").mkdir()
    (draft / "draft").write_bytes(b"half a page")
    put(PrefixStore(tmp_path, "model"), A)
    assert not draft.exists()


def test_failures_leave_the_cache_unchanged(tmp_path):
    put(store := PrefixStore(tmp_path, "model"), A)
    small = pool_of(B[:4], memory_budget=3 * 32)
    with pytest.raises(CacheFull):
        store.restore(A, small, seq=1)
    assert (small.seqs, small.usage().used_bytes) == ([0], 32)
    with pytest.raises(ParametersInvalid, match="seq: expected an empty sequence"):
        store.restore(A, small)
    with pytest.raises(ParametersInvalid, match="tokens: expected at most the 4"):
        store.put(B, small)
    with pytest.raises(ParametersInvalid, match="tokens: expected 1 dimensions"):
        store.put([B[:4]], small)

    gone = PrefixStore(tmp_path / "gone", "model")
    (tmp_path / "gone").rmdir()
    assert restored(gone, A) == 0
    (tmp_path / "gone").touch()
    with pytest.raises(CacheFileError, match="cannot store a prefix"):
        put(gone, A)


@pytest.mark.full
def test_two_processes_put_restore_and_evict_at_once(tmp_path):
    program = """if True:
        import random, sys, torch, npu_ops
        store, hits = npu_ops.PrefixStore(sys.argv[1], "model", max_bytes=6000), 0
        print(flush=True)
        rng = random.Random(input())
        for _ in range(200):
            tokens = torch.tensor([rng.randrange(2) for _ in range(4)]).repeat_interleave(4)
            pool = npu_ops.PagedCache({"sum": ((), torch.int64)}, page_size=4)
            hits += (count := store.restore(tokens, pool))
            assert torch.equal(pool.read()["sum"], tokens.cumsum(0)[:count])
            pool.append({"sum": tokens.cumsum(0)[count:]})
            assert store.put(tokens, pool) == 16
        print(hits)
    """
    command = [sys.executable, "-W", "error:npu_ops", "-c", program, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(command, **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for seed, child in enumerate(children):
        print(seed, file=child.stdin, flush=True)
    hits = [child.communicate()[0] for child in children]
    assert [child.returncode for child in children] == [0, 0]
    assert all(0 < int(each) < 200 * 16 for each in hits)
    assert sum(path.stat().st_size for path in pages_in(tmp_path)) <= 6000
