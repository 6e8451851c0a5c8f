"""Streams with a ratio, a window, a compressor's state or a packed format."""

import copy
import hashlib
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import npu_ops
from npu_ops import CacheFileError, CacheFull, PagedCache, ParametersInvalid, PrefixStore

# Its files of format version 2 are never to be written again.
DATA = Path(__file__).parents[1] / "data"
STREAMS = {
    "window": ((2,), torch.int32, {"window": 6}),
    "plain": ((2,), torch.int32),
    "entries": ((2,), torch.int32, {"ratio": 3}),
    "state": ((2,), torch.float32, {"ratio": 3, "state_groups": 2}),
    "long state": ((2,), torch.float32, {"ratio": 8, "state_groups": 1}),
    "packed": ((1, 68), torch.uint8, {"ratio": 2, "format": "mxfp4_index"}),
}
SELECTIONS = {
    "all": list(STREAMS),
    "no plain": ["entries", "window", "state"],
    "only a window": ["window"],
    "no window": ["plain", "packed"],
}


def new_pool(names=STREAMS, **options):
    options = {"page_size": 4, "max_rollback": 5} | options
    return PagedCache({name: STREAMS[name] for name in names}, **options)


def rows_of(name, tokens, first=0):
    """Every row that the tokens from `first` on add. A row tells the token that finished it."""
    shape, dtype, *_ = STREAMS[name]
    ratio = {"entries": 3, "packed": 2}.get(name, 1)
    values = torch.tensor(tokens[ratio - 1 :: ratio][first // ratio :], dtype=torch.int64)
    return (values[:, None] + torch.arange(shape[-1])).to(dtype).view(-1, *shape)


def expected(name, tokens):
    length = len(tokens)
    first = {"window": length - 6, "state": length // 3 * 3 - 3, "long state": length // 8 * 8}
    return rows_of(name, tokens, max(0, first.get(name, 0)))


def append(pool, tokens, new, seq=0):
    rows = {name: rows_of(name, tokens + new, len(tokens)) for name in pool.read(seq)}
    pool.append(rows, seq)
    return tokens + new


def extend(pool, tokens, new, seq):
    """As a caller of the ops does it: through the slots."""
    pool.extend(len(new), seq)
    for name in pool.read(seq):
        rows, slots = rows_of(name, tokens + new, len(tokens)), pool.slots(name, len(new), seq)
        assert "state" in name or (slots >= 0).all()
        rows, slots, pages = rows[slots >= 0], slots[slots >= 0], pool.pages(name)
        if name == "packed":
            values, scales, _ = npu_ops.packed_views(pages, "mxfp4_index")
            place = slots // pool.page_size, slots % pool.page_size
            values[place], scales.view(torch.uint8)[place] = rows.split([64, 4], -1)
        else:
            pages.flatten(0, 1)[slots] = rows
    return tokens + new


def assert_holds(pool, sequences):
    assert pool.seqs == sorted(sequences)
    for seq, tokens in sequences.items():
        assert pool.length(seq) == len(tokens)
        for name, rows in pool.read(seq).items():
            assert torch.equal(rows, expected(name, tokens)), (name, seq)


def reloaded(pool, folder):
    pool.save(folder / "pool")
    return PagedCache.load(folder / "pool")


@pytest.mark.parametrize("names", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("seed", range(6))
def test_random_changes_agree_with_lists(tmp_path, names, seed):
    rng, depth = random.Random(seed), [0, 5, 9][seed % 3]
    room = {"memory_budget": 600, "spill_dir": tmp_path} if seed >= 4 else {}
    pool = new_pool(names, page_size=[4, 1, 5, 20][seed % 4], max_rollback=depth, **room)
    sequences, longest = {0: append(pool, [], [1])}, {0: 1}
    for _ in range(120):
        seq, action = rng.choice(list(sequences)), rng.randrange(10)
        tokens = sequences[seq]
        if action < 5:
            new = [rng.randrange(150) for _ in range(rng.choice([0, 1, 1, 2, 7, 90]))]
            sequences[seq] = (append if action % 2 else extend)(pool, tokens, new, seq)
            longest[seq] = max(longest[seq], len(sequences[seq]))
        elif action < 7:
            length = max(0, len(tokens) - rng.choice([1, 2, depth, depth + 1, 1000]))
            if "window" in names and 0 < length < longest[seq] - depth:
                with pytest.raises(ParametersInvalid, match=f"max_rollback is {depth}"):
                    pool.rollback(len(tokens) - length, seq=seq)
            else:
                pool.rollback(len(tokens) - length, seq=seq)
                sequences[seq], longest[seq] = tokens[:length], longest[seq] * bool(length)
        elif action == 7:
            child = pool.fork(seq)
            sequences[child], longest[child] = tokens, longest[seq]
        elif action == 8 and len(sequences) > 2:
            pool.free(seq)
            del sequences[seq]
        else:
            ways = copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))
            pool = rng.choice([*ways, lambda x: reloaded(x, tmp_path)])(pool)
        assert_holds(pool, sequences)
        if "state" in names and pool.length(seq):
            assert pool.slots("state", 1, seq) >= min(pool.page_size, 16)  # never on page 0
    for seq in pool.seqs:
        pool.free(seq)
    assert pool.usage().used_bytes == 0


def test_a_windows_memory_does_not_grow_with_the_context():
    pool, sizes = new_pool(["window", "state"], memory_budget=600), set()
    for _ in range(2000):
        pool.extend(1)
        sizes.add(pool.usage().memory_bytes)
    assert max(sizes) <= 12 * 4 * 8
    assert pool.bytes_per_token == 0
    table = pool.block_table([0], "window")[0]
    assert (table >= 0).nonzero().flatten().tolist() == [497, 498, 499]  # from 2000 - 5 - 6 on


def test_a_long_prompt_takes_little_state_and_leaves_the_window_small():
    pool = new_pool(["window", "state"])
    tokens = extend(pool, [], [x % 150 for x in range(4000)], 0)
    assert len(pool.pages("window")) >= 1000
    assert pool.block_table([0], "state").count_nonzero() == 3
    assert len(pool.pages("state")) <= 4
    tokens = extend(pool, tokens, [7], 0)
    assert len(pool.pages("window")) <= 4
    assert pool.usage().memory_bytes <= 9 * 4 * 8
    pool.rollback(5)
    assert_holds(pool, {0: tokens[:-5]})


def test_the_budget_is_for_all_kinds_together():
    pool, tokens = new_pool(memory_budget=20_000), []
    with pytest.raises(CacheFull, match="memory_budget is 20000"):  # noqa: PT012
        while True:
            tokens = append(pool, tokens, [len(tokens) % 150])
    assert_holds(pool, {0: tokens})
    assert pool.usage().used_bytes > 16_000
    assert sum(pool.pages(name).nbytes for name in STREAMS) <= 20_000


@pytest.mark.parametrize("past", ["none", "a refused prompt", "a freed prompt"])
def test_room_that_one_kind_does_not_use_serves_the_others(past):
    pool, tokens = new_pool(["window", "entries"], memory_budget=100 * 32), []
    if past == "a refused prompt":
        with pytest.raises(CacheFull):
            pool.extend(396)  # the window's pages fit, and then the entries' do not
    elif past == "a freed prompt":
        pool.extend(300)
        pool.free(0)
    with pytest.raises(CacheFull):  # noqa: PT012
        while True:
            tokens = append(pool, tokens, [len(tokens) % 150])
    assert_holds(pool, {0: tokens})
    assert len(tokens) >= (100 - 4) * 4 * 3  # the window takes up to 4 pages


def test_a_call_that_fails_after_moving_room_keeps_to_the_budget():
    pool = new_pool(["plain", "window", "entries"], memory_budget=100 * 32)
    tokens = append(pool, [], [7] * 280)
    pool.rollback(280)
    tokens = append(pool, [], tokens[:9])
    with pytest.raises(CacheFull):
        pool.extend(180)  # the window takes the plain stream's room, and the entries find none
    assert sum(pool.pages(name).nbytes for name in pool.read()) <= 100 * 32
    assert_holds(pool, {0: tokens})


def test_a_copy_may_bring_a_spilled_kind_back_to_memory(tmp_path):
    pool = new_pool(["plain", "entries"], memory_budget=100 * 32, spill_dir=tmp_path)
    append(pool, [], [7] * 360)
    tokens = append(pool, [], [1, 2, 3, 4], seq=1)
    pool.free(0)
    assert pool.usage().disk_bytes
    assert_holds(twin := copy.deepcopy(pool), {1: tokens})
    assert not twin.usage().disk_bytes


def test_a_fork_copies_nothing_until_it_writes():
    tokens = append(pool := new_pool(), [], list(range(50)))
    before, child = pool.usage(), pool.fork()
    assert pool.usage() == before
    assert_holds(pool, {0: append(pool, tokens, [1] * 30), child: tokens})


@pytest.mark.parametrize(("format", "width"), [("flashmla_v4", 584), ("ascend_v4", 640)])
def test_packed_rows_written_by_an_op_survive_copies(tmp_path, format, width):
    pool = PagedCache({"kv": ((1, width), torch.uint8, {"format": format})}, page_size=4)
    slots, rows = pool.extend(7), torch.randn(7, 1, 512)
    npu_ops.write_packed_cache(npu_ops.packed_views(pool.pages("kv"), format), slots, rows)
    appended = copy.deepcopy(pool)
    appended.clear()
    appended.append(pool.read())
    for twin in (appended, reloaded(pool, tmp_path), pickle.loads(pickle.dumps(pool))):
        values, scales, rope = npu_ops.packed_views(twin.pages("kv"), format)
        decoded = values.float() * scales.float().repeat_interleave(64, -1)
        decoded = torch.cat([decoded, rope], -1).flatten(0, 1)[:7]
        torch.testing.assert_close(decoded, rows, rtol=0.07, atol=0.01)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (((2,), torch.int8, {"stride": 2}), "an option of streams..a..: expected one of ratio"),
        (((2,), torch.int8, {"ratio": 0}), "ratio: expected 1 to"),
        (((2,), torch.int8, {"window": 4, "ratio": 2}), "a window with no ratio"),
        (((2,), torch.half, {"state_groups": 1}), "float32 rows"),
        (((2,), torch.float32, {"state_groups": 3}), "state_groups: expected 1 to 2"),
        (((1, 580), torch.uint8, {"format": "flashmla_v4"}), r"rows of shape \[1, 584\]"),
        (((1, 68), torch.uint8, {"format": "fp4"}), "format: expected one of"),
        (((2,), torch.int8, 4), "a dict of options"),
    ],
)
def test_a_bad_stream_is_named(stream, message):
    with pytest.raises(ParametersInvalid, match=message):
        PagedCache({"a": stream})


def test_what_does_not_fit_is_refused_and_changes_nothing():
    tokens = append(pool := new_pool(["entries", "window"]), [], list(range(20)))
    one = torch.ones(1, 2, dtype=torch.int32)
    for call, message in [
        (lambda: pool.rollback(6), "remove: .* at most 5 tokens, since the stream 'window'"),
        (lambda: pool.rollback(3, [(1, 1)]), "reserve: .* the stream 'entries' has options"),
        (lambda: pool.append({"entries": one[:0], "window": one}), r"'entries'.*\[1, 2\]"),
        (lambda: pool.block_table([0]), "name: expected one of entries, window"),
        (lambda: pool.slots("window", 21), "n: expected 0 to 20"),
        (lambda: new_pool(max_rollback=-1), "max_rollback"),
    ]:
        with pytest.raises(ParametersInvalid, match=message):
            call()
        assert_holds(pool, {0: tokens})


def filled_for_the_fixture():
    tokens = append(pool := new_pool(), [], list(range(31)))
    return pool, {pool.fork(): tokens, 0: append(pool, tokens, [90, 91, 92])}


def test_a_version_2_file_and_its_prefix_store_open(tmp_path):
    sequences = filled_for_the_fixture()[1]
    assert_holds(pool := PagedCache.load(DATA / "paged_cache_v2.safetensors"), sequences)
    with pytest.raises(ParametersInvalid, match="max_rollback is 5"):
        pool.rollback(6)
    pool.rollback(5)
    assert_holds(pool, sequences | {0: sequences[0][:-5]})

    shutil.copytree(DATA / "prefix_store_v2", tmp_path / "store")
    pool.clear()
    assert PrefixStore(tmp_path / "store", "fixture").restore(range(6), pool) == 4
    assert_holds(pool, {0: [0, 1, 2, 3]})


@pytest.mark.parametrize(("names", "version"), [(["plain"], "1"), (["plain", "entries"], "2")])
def test_only_options_need_version_2(tmp_path, names, version):
    new_pool(names).save(tmp_path / "pool")
    with safe_open(tmp_path / "pool", "pt") as file:
        assert file.metadata()["version"] == version


@pytest.mark.parametrize(
    "change",
    [{"floor": 35}, {"floor": 0}, {"length": 33}, {"tables": []}, {"tables": [[0]] * 6}],
    ids=str,
)
def test_a_version_2_header_that_does_not_fit_is_refused(tmp_path, change):
    with safe_open(DATA / "paged_cache_v2.safetensors", "pt") as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    config = json.loads(metadata["config"])
    config["sequences"][0] |= change
    text = json.dumps(config)
    named = (name.encode() + tensors[name].numpy().tobytes() for name in sorted(tensors))
    checksum = hashlib.sha256(text.encode() + b"".join(named)).hexdigest()
    save_file(tensors, tmp_path / "pool", metadata | {"config": text, "sha256": checksum})
    with pytest.raises(CacheFileError, match="header is damaged"):
        PagedCache.load(tmp_path / "pool")


@pytest.mark.parametrize("names", SELECTIONS.values(), ids=SELECTIONS)
def test_a_prefix_resumes_where_it_was_put(tmp_path, names):
    store, pool, slides = PrefixStore(tmp_path, ""), new_pool(names), "window" in names
    tokens = append(pool, [], list(range(14)))
    assert store.put(tokens, pool) == 12
    tokens = append(pool, tokens, list(range(14, 43)))
    assert store.put(tokens, pool) == 40
    for given, found in [(43, 40), (39, 12 if slides else 36), (11, 0 if slides else 8)]:
        twin = new_pool(names)
        assert store.restore(tokens[:given], twin) == found
        if slides and found:
            with pytest.raises(ParametersInvalid, match="at most 0 tokens"):
                twin.rollback(1)
        assert_holds(reloaded(twin, tmp_path), {0: tokens[:found]} if found else {})
        assert_holds(twin, {0: append(twin, tokens[:found], [5, 6, 7])})


def test_put_counts_pages_that_finish_no_row(tmp_path):
    store, (pool, twin) = (
        PrefixStore(tmp_path, ""),
        (new_pool(["entries"], page_size=1) for _ in "ab"),
    )
    tokens = extend(pool, [], list(range(8)), 0)
    assert store.put(tokens, pool) == store.restore(tokens, twin) == 8
    assert_holds(twin, {0: tokens})


def test_a_prefix_whose_window_is_gone_is_refused(tmp_path):
    tokens = append(pool := new_pool(), [], list(range(30)))
    with pytest.raises(ParametersInvalid, match=r"tokens: .* the stream 'window' has dropped"):
        PrefixStore(tmp_path, "").put(tokens[:25], pool)
    assert not list(tmp_path.iterdir())
    assert PrefixStore(tmp_path, "", max_bytes=3000).put(tokens, pool) == 0


def test_a_damaged_file_falls_back_to_an_earlier_ending(tmp_path):
    store, pool = PrefixStore(tmp_path, ""), new_pool()
    store.put(tokens := append(pool, [], list(range(8))), pool)
    early = set(tmp_path.glob("*-page"))
    store.put(tokens := append(pool, tokens, list(range(8, 20))), pool)
    for path in set(tmp_path.glob("*-page")) - early:
        path.write_bytes(path.read_bytes()[:-1])
        twin = new_pool()
        with pytest.warns(UserWarning, match="drops a stored page") as caught:
            assert store.restore(tokens, twin) == 8
        assert caught[0].filename == __file__
        assert_holds(twin, {0: tokens[:8]})
        assert store.put(tokens, pool) == 20
