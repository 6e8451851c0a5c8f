import random

import pytest
import torch

from npu_ops import KVCache, ParametersInvalid
from npu_ops._core import op as registration
from npu_ops.formats.keys import FLOAT_DTYPES, MODES

from support.oracles import kv_cache as oracle


def filled(tokens, heads, width, seed=0, **options):
    """Its pages are not consecutive, and its unused slots hold NaN."""
    cache = KVCache(heads, width, **options)
    cache.pool.extend(2 * tokens + 5 * cache.pool.page_size)
    for side in ("key", "value"):
        cache.pool.pages(side).view(torch.uint8).fill_(255)
    cache.free(0)
    key, value = torch.randn(2, tokens, heads, width, generator=torch.Generator().manual_seed(seed))
    for some in torch.arange(tokens).tensor_split(3):
        cache.append(key[some] + 1, value[some])
        cache.pool.extend(1, seq=1)
    return cache


def assert_attends(cache, query, **options):
    expected = oracle.attention(query, *cache.read(), **options)
    actual = cache.attend(query, **options)
    assert actual.dtype == query.dtype
    rtol = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}[query.dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=1e-5)


@pytest.mark.parametrize("seed", range(64))
def test_random_caches(cpu_backend, seed):
    rng = random.Random(seed)
    modes = {"key_mode": MODES[seed % 4], "value_mode": MODES[seed // 4 % 4]}
    dtype = (
        rng.choice(FLOAT_DTYPES) if seed % 16 == 0 else torch.float32
    )  # so that read does not round
    tokens, heads = rng.choice([1, 63, 64, 65, 200]), rng.randint(1, 3)
    width, page_size = rng.choice([1, 20, 32, 72, 96, 128]), rng.choice([1, 5, 16, 128])
    cache = filled(tokens, heads, width, seed, dtype=dtype, page_size=page_size, **modes)
    for queries, group in [(1, 1), (1, 2), (1, 3), (2, 4), (rng.randint(3, 70), rng.randint(1, 4))]:
        query = torch.randn(width, min(queries, tokens), heads * group).permute(1, 2, 0)
        scale = rng.choice([None, None, -0.1, 0])
        assert_attends(
            cache, query.to(rng.choice(FLOAT_DTYPES)), scale=scale, causal=rng.random() < 0.7
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("queries", [1, 70])
def test_long_caches_whatever_the_threads_and_pages(cpu_backend, mode, queries):
    query, results = torch.randn(queries, 6, 32) * 3, []
    for threads, page_size in [(1, 128), (3, 7)]:
        torch.set_num_threads(threads)
        modes = {"key_mode": mode, "value_mode": mode}
        cache = filled(3100, 2, 32, dtype=torch.float32, page_size=page_size, **modes)
        results.append(cache.attend(query))
    assert_attends(cache, query)
    assert cpu_backend == "reference" or torch.equal(*results)


@pytest.mark.parametrize("key_mode", ["none", "int8"])
@pytest.mark.parametrize("value_mode", ["none", "int8"])
def test_bfloat16_prefill_keeps_float32_precision(cpu_backend, key_mode, value_mode):
    cache = filled(700, 2, 72, dtype=torch.bfloat16, key_mode=key_mode, value_mode=value_mode)
    query = torch.randn(21, 4, 72, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = cache.attend(query.float(), backend="reference")
    torch.testing.assert_close(cache.attend(query).float(), exact, rtol=2**-8, atol=2e-6)


@pytest.mark.parametrize("group", [1, 4, 20])
def test_logits_far_apart(cpu_backend, group):
    cache = KVCache(1, 32, dtype=torch.float32)
    key = torch.zeros(2500, 1, 32)
    key[:, 0, 0] = -1e4 - torch.arange(-1500, 1000).abs()
    cache.append(key, torch.arange(2500.0).view(-1, 1, 1).expand(-1, 1, 32))
    query = torch.ones(1, group, 32)
    assert cache.attend(query, scale=1000).unique().tolist() == [1500]
    assert cache.attend(query, scale=-1000).unique().tolist() == [0]


def test_a_nan_query_spoils_only_its_own_row(cpu_backend):
    query = torch.randn(3, 2, 32)
    query[1, 0, 5] = torch.nan
    for some in (query, query[1:2]):
        out = filled(100, 1, 32).attend(some)
        assert torch.equal(out.isnan().any(-1), some.isnan().any(-1))


def test_nothing_to_attend_to(cpu_backend):
    for cache in (KVCache(2, 8, key_mode="tq3"), filled(0, 2, 8)):
        assert not cache.attend(torch.ones(3, 2, 8), causal=False).any()
        assert cache.attend(torch.ones(0, 2, 8)).shape == (0, 2, 8)


def test_autocast_changes_nothing(cpu_backend):
    cache, query = filled(50, 1, 32), torch.randn(1, 2, 32)
    with torch.autocast("cpu"):
        under_autocast = cache.attend(query)
    assert torch.equal(under_autocast, cache.attend(query))


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        (torch.ones(2, 8), {}, "query: expected 3 dimensions"),
        (torch.ones(1, 3, 8), {}, "query: expected a multiple of the cache's 2 heads, got 3"),
        (torch.ones(1, 2, 9), {}, "query: expected heads of 8 channels, got 9"),
        (torch.ones(4, 2, 8), {}, "query: expected at most the 3 tokens appended, got 4"),
        (torch.ones(1, 2, 8).int(), {}, "query: expected dtype"),
        (torch.ones(1, 2, 8), {"scale": torch.inf}, "scale: expected a finite number"),
        (torch.ones(1, 2, 8), {"seq": -1}, "seq: "),
    ],
)
def test_bad_arguments(query, options, message):
    with pytest.raises(ParametersInvalid, match=message):
        filled(3, 2, 8, key_mode="tq4").attend(query, **options)


def op_arguments(table=(0,), length=3):
    pages = [filled(3, 2, 8, key_mode="tq4").pool.pages(side) for side in ("key", "value")]
    pages = [each[:1].clone().zero_() for each in pages]
    lengths = torch.tensor(table), torch.tensor([length])
    return torch.randn(1, 4, 8), *pages, "tq4", "none", *lengths, 0.5, True


@pytest.mark.parametrize(("table", "length"), [((1,), 3), ((-1,), 3), ((0,), 129), ((0,), -1)])
def test_the_op_checks_its_table(cpu_backend, table, length):
    with pytest.raises(ParametersInvalid, match=r"(block_table|length)\[0\]"):
        torch.ops.npu_ops.kv_attend(*op_arguments(table, length))


@pytest.mark.parametrize("mode", MODES)
def test_a_cache_on_a_device_never_reads_its_tensors(monkeypatch, mode):
    ran = set()

    def run_on_meta(declared, call, args):
        ran.add(declared.name)
        return registration.run_kernel(declared, call, args)

    monkeypatch.setattr(registration, "skip_kernel", run_on_meta)
    cache = KVCache(2, 40, key_mode=mode, value_mode="int8", page_size=4, device="meta")
    rows = torch.empty(10, 2, 40, device="meta")
    cache.append(rows, rows)
    cache.rollback(6, [(1, 2)], seq=(fork := cache.fork()))
    assert cache.read(fork)[0].shape == (6, 2, 40)
    assert cache.attend(rows[:3], fork).is_meta
    assert ran == {"kv_encode", "kv_decode", "kv_attend"}


def test_logits_that_are_all_minus_infinity_give_nan(cpu_backend):
    cache, query = KVCache(1, 8), torch.ones(1, 2, 8)
    cache.append(torch.ones(5, 1, 8), torch.ones(5, 1, 8))
    query[0, 0, 0] = -torch.inf
    assert cache.attend(query)[0].isnan().tolist() == [[True] * 8, [False] * 8]
