"""Ctrl-C at any line of a method that changes a cache leaves the cache as it was."""

import copy
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import npu_ops
from npu_ops import KVCache, PrefixStore
from npu_ops.cache import pool_base
from npu_ops.integrations.transformers import CompressedCache, LatentCache, ModelCache, patch

from support.models import PROMPTS, decoder, stock_model
from support.v4_models import CSA, stock_v4

PACKAGE = Path(npu_ops.__file__).parent
WATCHED = str(PACKAGE / "cache"), str(PACKAGE / "integrations")
ROWS = torch.randn(40, 1, 4, generator=torch.Generator().manual_seed(0))


def interrupted(call, stop, seen):
    """Raise at the `stop`-th line that runs, counting each line's first few runs. Say if it did."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        place = frame.f_code, frame.f_lineno
        if event == "line":
            seen[place] = seen.get(place, 0) + 1
            if seen[place] <= 3 and next(lines) == stop:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def contents(cache):
    pool = cache.pool
    rows = {seq: [each.tolist() for each in pool.read(seq).values()] for seq in pool.seqs}
    return rows, pool.usage(), [pool.block_table(pool.seqs, x).tolist() for x in pool.read()]


def assert_all_or_nothing(cache, change):
    before, expected = contents(cache), copy.deepcopy(cache)
    change(expected)
    assert contents(expected) != before
    for stop in itertools.count():
        if not interrupted(lambda: change(cache), stop, {}):
            break
        assert contents(cache) == before, f"at line {stop}"
    assert stop > 5
    assert contents(cache) == contents(expected)
    for seq in cache.pool.seqs:  # which shows a page that is still counted as held
        cache.pool.free(seq)
    assert cache.pool.usage().used_bytes == 0


CHANGES = {
    "append": lambda cache, store: cache.append(ROWS[:5], -ROWS[:5]),
    "append and grow": lambda cache, store: cache.append(ROWS, -ROWS, seq=9),
    "append rows": lambda cache, store: cache.pool.append({"key": ROWS[:3], "value": ROWS[:3]}),
    "extend": lambda cache, store: cache.pool.extend(1, seq=2),
    "rollback": lambda cache, store: cache.rollback(5),
    "rollback and keep": lambda cache, store: cache.rollback(9, [(1, 3), (6, 2)]),
    "rollback in place": lambda cache, store: cache.rollback(9, [(1, 3), (6, 2)], seq=2),
    "fork": lambda cache, store: cache.fork(),
    "free": lambda cache, store: cache.free(2),
    "clear": lambda cache, store: cache.clear(),
    "restore": lambda cache, store: store.restore(range(8), cache, seq=7),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("budget", [None, 1536, 0], ids=["in memory", "spilling", "spilled"])
def test_a_pool(tmp_path, monkeypatch, change, budget):
    monkeypatch.setattr(pool_base, "_MOVE_BYTES", 64)
    room = {"page_size": 4, "memory_budget": budget, "spill_dir": tmp_path}
    cache, store = KVCache(1, 4, dtype=torch.float32, **room), PrefixStore(tmp_path, "")
    cache.append(ROWS[:10], ROWS[10:20])
    cache.fork()
    cache.append(ROWS[20:30], ROWS[30:], seq=2)
    cache.append(*torch.full((2, 8, 1, 4), 7.0), seq=3)
    cache.free(3)
    store.put(range(8), cache)
    assert_all_or_nothing(cache, lambda cache: change(cache, store))


KINDS = {
    "window": ((1, 4), torch.float32, {"window": 3}),
    "entries": ((1, 4), torch.float32, {"ratio": 2}),
    "state": ((4,), torch.float32, {"ratio": 2, "state_groups": 2}),
}


def append_kinds(cache, count, seq=0):
    rows = {"window": ROWS[:count], "entries": -ROWS[: count // 2], "state": ROWS[:count, 0]}
    cache.pool.append(rows, seq)


KIND_CHANGES = {
    "append": lambda cache, store: append_kinds(cache, 12),
    "append and shrink": lambda cache, store: append_kinds(cache, 2, seq=2),
    "rollback": lambda cache, store: cache.pool.rollback(2),
    "fork": lambda cache, store: cache.pool.fork(),
    "free": lambda cache, store: cache.pool.free(2),
    "clear": lambda cache, store: cache.pool.clear(),
    "restore": lambda cache, store: store.restore(range(8), cache, seq=7),
}


@pytest.mark.parametrize("change", KIND_CHANGES.values(), ids=KIND_CHANGES)
def test_a_pool_with_windows(tmp_path, change):
    cache = SimpleNamespace(pool=npu_ops.PagedCache(KINDS, page_size=4, max_rollback=2))
    append_kinds(cache, 10)
    (store := PrefixStore(tmp_path, "")).put(range(8), cache)
    cache.pool.fork()
    cache.pool.extend(200, seq=2)
    for name in KINDS:
        slots = cache.pool.slots(name, 200, seq=2)
        cache.pool.pages(name).flatten(0, 1)[slots[slots >= 0]] = 7.0
    assert_all_or_nothing(cache, lambda cache: change(cache, store))


MODEL_CHANGES = {
    "crop": lambda cache: cache.crop(-3),
    "reset": lambda cache: cache.reset(),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
    "repeat": lambda cache: cache.batch_repeat_interleave(2),
    "update": lambda cache: cache.update(*ROWS.new_ones(2, 2, 2, 3, 12), 0),
}


def test_a_pool_whose_kinds_trade_room():
    pool = npu_ops.PagedCache(KINDS, page_size=4, max_rollback=2, memory_budget=60 * 64)
    append_kinds(cache := SimpleNamespace(pool=pool), 6)
    with pytest.raises(npu_ops.CacheFull):
        pool.extend(200, seq=1)
    assert len(pool.pages("window")) > 50
    assert_all_or_nothing(cache, lambda cache: append_kinds(cache, 40, seq=2))
    assert len(pool.pages("window")) < 10


@pytest.mark.parametrize("change", MODEL_CHANGES.values(), ids=MODEL_CHANGES)
def test_a_models_cache(change):
    cache = ModelCache(model := decoder(num_hidden_layers=1), page_size=4)
    model(PROMPTS[:, :6], cache=cache)
    assert_all_or_nothing(cache, change)


def test_a_patched_layer():
    model = patch(stock_model(num_hidden_layers=1)).model
    model(PROMPTS[:, :3], cache=(cache := LatentCache(model, page_size=4)))
    hidden = torch.randn(2, 2, 48)
    rope = model.rotary_emb(hidden, torch.tensor([[3, 4]]))
    attention = model.layers[0].self_attn
    assert_all_or_nothing(cache, lambda cache: attention(hidden, rope, None, cache))


@pytest.mark.full
def test_a_patched_v4_layer():
    model = patch(stock_v4(layer_types=[CSA])).model
    model(PROMPTS[:, :14], cache=(cache := CompressedCache(model, page_size=4, max_rollback=1)))
    hidden, positions = torch.randn(2, 30, 48), torch.arange(14, 44)[None]
    rope = {"compress": model.rotary_emb(hidden, positions, "compress")}
    attention = model.layers[0].self_attn
    assert_all_or_nothing(cache, lambda cache: attention(hidden, rope, positions, None, cache))


@pytest.mark.parametrize("kind", [ModelCache, LatentCache])
def test_a_pass_that_stops_between_layers_shows_no_row(tmp_path, kind):
    model = decoder() if kind is ModelCache else patch(stock_model())
    model(PROMPTS[:, :3], cache=(cache := kind(model, page_size=4)))
    before = contents(cache)[0]

    def ctrl_c(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(ctrl_c), pytest.raises(KeyboardInterrupt):
        model(PROMPTS[:, 3:], cache=cache)
    assert contents(cache)[0] == before
    cache.pool.save(tmp_path / "pool")
    assert npu_ops.PagedCache.load(tmp_path / "pool").length() == 3
    cache.crop(0)
    torch.testing.assert_close(
        model(PROMPTS[:, 3:], cache=cache).logits, model(PROMPTS).logits[:, 3:], rtol=0, atol=1e-4
    )
