"""The KV cache: attention against PyTorch's fastest, appends, the codecs' error, and spill."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from npu_ops import KVCache
from npu_ops.bench import timing
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work, best_times

_QUERY_HEADS, _KV_HEADS, _WIDTH, _TOKENS = 32, 8, 128, 32768
_ATTEND_TARGETS = {"int8": 2.5, "none": 1.3, "tq4": 1.3, "tq3": 1.3}
_ERROR_TARGETS = {"int8": 5e-5, "tq4": 0.0092, "tq3": 0.033}
_MIB = 1 << 20


def _normal(tokens: int, heads: int = _KV_HEADS, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, heads, _WIDTH, generator=generator).bfloat16()


def _filled(mode: str, key: Tensor, value: Tensor, copies: int = 1) -> KVCache:
    cache = KVCache(_KV_HEADS, _WIDTH, key_mode=mode, value_mode=mode)
    for _ in range(copies):
        cache.append(key, value)
    return cache


def attention_baselines(
    query: Tensor, key: Tensor, value: Tensor
) -> dict[str, Callable[[], Tensor]]:
    """Each takes a head-major bf16 cache, and folds a KV head's query heads into the query axis."""
    tokens, heads = len(query), key.shape[1]
    q = query.unflatten(1, (heads, -1)).permute(1, 2, 0, 3).flatten(1, 2)[None].contiguous()
    k, v = (each.transpose(0, 1).contiguous()[None] for each in (key, value))
    scaled = q * query.shape[2] ** -0.5
    if tokens == 1:
        return {
            "sdpa": partial(scaled_dot_product_attention, q, k, v),
            "matmuls": lambda: (scaled @ k.mT).softmax(-1) @ v,
            "matmuls, keys first": lambda: (k @ scaled.mT).mT.softmax(-1) @ v,
        }
    seen = torch.ones(tokens, len(key), dtype=torch.bool).tril(len(key) - tokens)
    mask = torch.where(seen, 0, -torch.inf).to(q.dtype).repeat(q.shape[2] // tokens, 1)
    return {"sdpa": partial(scaled_dot_product_attention, q, k, v, mask)}


def _attend(
    queries: int, tokens: int, targets: dict[str, float], seconds: float
) -> Iterator[Result]:
    query = _normal(queries, _QUERY_HEADS)
    key = _normal(tokens, seed=1)
    value = _normal(tokens, seed=2)
    baselines = attention_baselines(query, key, value)
    for mode in _ATTEND_TARGETS:
        ours = partial(_filled(mode, key, value).attend, query, backend="cpu")
        times = best_times({"ours": ours, **baselines}, seconds)
        work = f"{mode}, {queries} of {tokens} tokens"
        yield against_fastest(work, times, baselines, targets.get(mode))


def attend_suite(seconds: float) -> Iterator[Result]:
    yield from _attend(1, _TOKENS, _ATTEND_TARGETS, seconds)
    yield from _attend(1, 1024, {"int8": 1.5}, seconds)
    yield from _attend(256, 4096, {}, seconds)


def _append_times(mode: str) -> Result:
    block, token = _normal(1024), _normal(1)
    caches = [_filled(mode, block, block, copies) for copies in (1, 128)]
    appends: list[Work] = [partial(cache.append, token, token, backend="cpu") for cache in caches]
    times = [[timing.time_once(append) for append in appends] for _ in range(512)]
    short, long = map(statistics.median, zip(*times, strict=True))
    figure = Figure("time_ratio", long / short, 1.2)
    return Result(f"{mode}, median append at 128K tokens", [figure], long, "at 1K", short)


def _spill() -> Result:
    budget, block, query = 128 * _MIB, _normal(1024), _normal(1, _QUERY_HEADS)

    def fill_and_use(folder: str) -> None:
        cache = KVCache(_KV_HEADS, _WIDTH, memory_budget=budget, spill_dir=folder)
        while cache.usage().used_bytes < 10 * budget:
            cache.append(block, block)
        cache.attend(query, backend="cpu")

    with tempfile.TemporaryDirectory() as folder:
        peak = timing.peak_anonymous_bytes(partial(fill_and_use, folder))
    figure = Figure("mib_over_budget", (peak - budget) / _MIB, 64)
    return Result("1280 MiB appended and attended to, on a budget of 128", [figure])


def encode_suite(seconds: float) -> Iterator[Result]:
    yield from map(_append_times, _ATTEND_TARGETS)
    rows = _normal(4096)

    def append(cache: KVCache) -> None:
        cache.free(0)
        cache.append(rows, rows, backend="cpu")

    for mode in _ERROR_TARGETS:
        works = {each: partial(append, _filled(each, rows, rows)) for each in (mode, "none")}
        times = best_times(works, seconds)
        figure = Figure("time_ratio", times[mode] / times["none"])
        yield Result(f"{mode}, 4096 tokens", [figure], times[mode], "mode none", times["none"])
    yield _spill()


def decode_suite(seconds: float) -> Iterator[Result]:
    exact = torch.randn(4096, _KV_HEADS, _WIDTH, generator=torch.Generator().manual_seed(0))
    for mode, target in _ERROR_TARGETS.items():
        cache = KVCache(_KV_HEADS, _WIDTH, dtype=torch.float32, key_mode=mode, value_mode=mode)
        cache.append(exact, exact, backend="cpu")
        read = partial(cache.read, backend="cpu")
        error = float((read()[0] - exact).square().sum() / exact.square().sum())
        time = best_times({"read": read}, seconds)["read"]
        yield Result(
            f"{mode}, 4096 tokens to float32", [Figure("relative_mse", error, target)], time
        )


SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "kv_encode": encode_suite,
    "kv_decode": decode_suite,
    "kv_attend": attend_suite,
}
