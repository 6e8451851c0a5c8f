"""Every way of copying a stateful object gives one that works, and shares nothing."""

import copy
import io
import multiprocessing
import os
import pickle
from pathlib import Path

import pytest
import torch

from npu_ops import CacheFileError, KVCache, PagedCache, PrefixStore
from npu_ops.integrations.transformers import LatentCache, ModelCache, patch, unpatch

from support.models import PROMPTS, decoder, stock_model

DATA = Path(__file__).parents[1] / "data"
ROWS = torch.randn(23, 2, 32, generator=torch.Generator().manual_seed(0))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def queued(value):
    queue = multiprocessing.Queue()
    queue.put(value)
    return queue.get(timeout=60)


COPIES = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "queue": queued,
}
each_copy = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


def paged(**room):
    """Each of these returns a cache, and a function that changes it and returns what it holds."""
    streams = {"fp8": ((2, 32), torch.float8_e4m3fn), "flag": ((), torch.bool)}

    def use(cache, number):
        cache.rollback(min(2, cache.length()))
        rows = ROWS[:5] * number
        cache.append({"fp8": rows.to(torch.float8_e4m3fn), "flag": rows[:, 0, 0] > 0})
        return cache.pages("fp8").float()[cache.block_table([0])[0]].flatten(0, 1)[: cache.length()]

    return PagedCache(streams, page_size=4, **room), use


def kv(**room):
    def use(cache, number):
        cache.rollback(min(2, cache.length()))
        cache.append(ROWS[:5] * number, ROWS[5:10] + number)
        return cache.attend(ROWS[:1])

    return KVCache(2, 32, key_mode="int8", page_size=4, **room), use


def of_model(model, kind, room):
    def use(cache, number):
        cache.crop(-2)
        return model(PROMPTS[:, number : number + 5], cache=cache).logits

    return kind(model, page_size=4, **room), use


CACHES = {
    "PagedCache": paged,
    "KVCache": kv,
    "ModelCache": lambda **room: of_model(decoder(), ModelCache, room),
    "LatentCache": lambda **room: of_model(patch(stock_model()), LatentCache, room),
}
each_cache = pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)


def history(make, *numbers):
    cache, use = make()
    return [use(cache, number) for number in numbers][-1]


@each_cache
@each_copy
@pytest.mark.parametrize("budget", [None, 0], ids=["in memory", "spilled"])
def test_a_copy_behaves_as_the_original_and_apart_from_it(tmp_path, make, copied, budget):
    original, use = make(memory_budget=budget, spill_dir=tmp_path)
    use(original, 1)
    twin = copied(original)
    assert getattr(twin, "pool", twin).usage() == getattr(original, "pool", original).usage()
    use(twin, 2), use(original, 3)
    assert torch.equal(use(twin, 4), history(make, 1, 2, 4))
    assert torch.equal(use(original, 5), history(make, 1, 3, 5))


def in_a_fork(work, meanwhile):
    """Run `work` in a child, after the parent has run `meanwhile`."""
    context = multiprocessing.get_context("fork")
    go = context.Event()

    def child():
        torch.set_num_threads(1)
        assert go.wait(60)
        work()

    (process := context.Process(target=child)).start()
    meanwhile()
    go.set()
    process.join(60)
    assert process.exitcode == 0


@each_cache
@pytest.mark.parametrize("budget", [None, 0], ids=["in memory", "spilled"])
def test_a_forked_process_has_its_own_cache_or_is_refused(tmp_path, make, budget):
    cache, use = make(memory_budget=budget, spill_dir=tmp_path)
    use(cache, 1)

    def work():
        if budget is None:
            assert torch.equal(use(cache, 2), history(make, 1, 2))
            return
        pool = getattr(cache, "pool", cache)
        for call in (pool.read, lambda: pool.extend(99), lambda: pickle.dumps(cache)):
            with pytest.raises(CacheFileError, match=f"spilled by process {os.getppid()}"):
                call()
        assert pool.length() == 5
        pool.clear()
        assert torch.equal(use(cache, 2), history(make, 2))

    in_a_fork(work, lambda: use(cache, 3))
    assert torch.equal(use(cache, 4), history(make, 1, 3, 4))


def test_a_cache_outlives_the_process_that_sent_it():
    queue = multiprocessing.get_context("fork").SimpleQueue()
    cache, use = kv()
    in_a_fork(lambda: (use(cache, 1), queue.put(cache)), lambda: None)
    assert torch.equal(use(queue.get(), 2), history(kv, 1, 2))


def test_a_pickle_holds_only_live_rows():
    pool = PagedCache({"text": ((6,), torch.uint8)}, page_size=4)
    for seq, word in enumerate([b"secret", b"public"]):
        pool.append({"text": torch.tensor([list(word)] * 2, dtype=torch.uint8)}, seq)
    pool.free(0)
    pickled = pickle.dumps(pool)
    assert (pickled.count(b"public"), pickled.count(b"secret")) == (2, 0)


@each_copy
def test_a_copy_taken_during_a_pass_can_finish_it(copied):
    cache, states = ModelCache(decoder(), page_size=4), torch.randn(1, 2, 7, 12)
    cache.update(states, states, 0)
    twin = copied(cache)
    twin.update(-states, -states, 1)
    assert torch.equal(twin.pool.read()["key.0"], states[0].transpose(0, 1))


@each_copy
def test_a_copied_store_uses_the_same_directory(tmp_path, copied):
    (cache, use), store = kv(), PrefixStore(tmp_path, "model", max_bytes=1 << 20)
    use(cache, 1)
    assert store.put([1] * 4, cache) == copied(store).put([2] * 4, cache) == 4
    in_a_fork(lambda: store.put([3] * 4, cache), lambda: None)
    assert [copied(store).restore([token] * 4, kv()[0]) for token in (1, 2, 3, 4)] == [4, 4, 4, 0]


@each_copy
def test_a_copied_model_is_patched_and_runs_on_its_own_weights(copied):
    model = patch(stock_model("glm"), index_dtype=torch.int8)
    expected, twin = model(PROMPTS).logits, copied(model)
    unpatch(model).model.layers[0].self_attn.o_proj = torch.nn.Linear(40, 48)
    assert torch.equal((result := twin(PROMPTS)).logits, expected)
    assert result.cache.pool.pages("index_key.0").dtype == torch.int8
    assert torch.equal(unpatch(twin)(PROMPTS).logits, stock_model("glm")(PROMPTS).logits)


def test_a_patched_model_runs_in_a_forked_process():
    torch.set_num_threads(1)
    model = patch(stock_model())
    expected = model(PROMPTS).logits
    in_a_fork(lambda: torch.testing.assert_close(model(PROMPTS).logits, expected), lambda: None)


def test_caches_pickled_by_the_first_release_open(tmp_path, monkeypatch):
    """One was spilled, so it names descriptors. All hold ROWS[:6], in place of keys and values."""
    monkeypatch.chdir(tmp_path)
    for cache in torch.load(DATA / "pickled_caches_v1.pt", weights_only=False):
        if isinstance(cache, ModelCache):
            new = ROWS[6:9, :, :12].transpose(0, 1)[None]
            key, _ = [cache.update(new, new, layer) for layer in range(2)][1]
            assert torch.equal(key[0].transpose(0, 1), ROWS[:9, :, :12])
        else:
            cache.append(ROWS[6:], ROWS[6:])
            fresh = KVCache(2, 32, dtype=torch.float32)
            fresh.append(ROWS, ROWS)
            assert torch.equal(cache.attend(ROWS[:1]), fresh.attend(ROWS[:1]))
