"""The indexer at V3.2's shape: the whole call, selection included, on shuffled pages."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import npu_ops
from npu_ops import testing
from npu_ops.backends.cpu import extension
from npu_ops.bench import indexer_baselines
from npu_ops.bench.results import Figure, Result, against_fastest, on_two_threads
from npu_ops.bench.timing import Work, best_times, peak_bytes

TOP_K = 2048
_LONGEST = 131072
_KEY_COUNTS = (256, 1024, 4096, 32768, _LONGEST)
_RAGGED = tuple(1000 + 2003 * (request * 7 % 16) for request in range(16))


class Goal(NamedTuple):
    target: float | None = None
    aim: float | None = None


_NO_GOAL = Goal()
_INT8_SPEEDUP, _INT8_SHARE = Goal(1.7, 2.2), Goal(0.8, 0.9)
_FLOAT_SPEEDUP, _FLOAT_SHARE = Goal(1.2), Goal(0.7, 0.85)


def _inputs(key_lens: Sequence[int], query_lens: int = 1, **options: Any) -> dict[str, Any]:
    return testing.indexer_inputs(key_lens, query_lens, layout="TND", **options)


def _indexer(inputs: dict[str, Any]) -> Work:
    return partial(npu_ops.lightning_indexer, **inputs, top_k=TOP_K, backend="cpu")


def _decode(inputs: dict[str, Any]) -> Work:
    return partial(npu_ops.lightning_indexer_decode, **testing.decode_inputs(inputs), backend="cpu")


def _at_limit(inputs: dict[str, Any]) -> Work:
    """The multiply-adds that the visible keys need, by the bare instruction."""
    _, heads, width = inputs["query"].shape
    keys, queries = inputs["key_lens"].long(), inputs["query_lens"].long()
    pairs = int((queries * keys - queries * (queries - 1) // 2).sum())
    run, like, isa = extension.native.run_at_limit, inputs["query"], extension.isa_name()
    return partial(run, like, pairs * heads * width // run(like, 1, isa), isa)


def compare(
    work: str,
    ours: Work,
    inputs: dict[str, Any],
    seconds: float,
    speedup: Goal | None = _NO_GOAL,
    share: Goal = _NO_GOAL,
) -> Result:
    """Time `ours` against the instruction limit and, given a `speedup`, the fastest baseline."""
    finalists = {} if speedup is None else indexer_baselines.finalists(inputs, TOP_K)
    contenders: dict[object, Work] = {"ours": ours, "limit": _at_limit(inputs)}
    times = best_times(contenders | finalists, seconds)
    of_limit = Figure("share_of_limit", times["limit"] / times["ours"], *share)
    result = against_fastest(work, times, finalists if speedup else (), *speedup or ())
    result.figures.append(of_limit)
    return result


def _int8_cases() -> Iterator[tuple[str, dict[str, Any], Goal]]:
    for keys in _KEY_COUNTS:
        yield f"int8, {keys} keys", _inputs([keys]), _INT8_SHARE if keys >= 32768 else _NO_GOAL
    yield "int8, 16 ragged requests of 2 tokens", _inputs(_RAGGED, 2), _NO_GOAL


def mxfp4_against_int8(keys: int, seconds: float) -> Result:
    """Both sides quantise normally distributed values, which decides the spread of the scales."""
    inputs = _inputs([keys], dtype=torch.bfloat16)
    contenders = {}
    for name, quantise in (
        ("ours", npu_ops.mxfp4_quant),
        ("ours, int8", npu_ops.npu_dynamic_quant),
    ):
        parts = (*quantise(inputs["query"]), *quantise(inputs["key"]))
        names = "query", "query_scale", "key", "key_scale"
        contenders[name] = _indexer(inputs | dict(zip(names, parts, strict=True)))
    times = best_times(contenders, seconds)
    return against_fastest(f"mxfp4, {keys} keys", times, ["ours, int8"], 0.8)


def _scratch() -> Result:
    keys = 1 << 20
    ours = _indexer(_inputs([keys]))
    ours()  # the first call also loads code
    return Result(f"scratch, {keys} keys", [Figure("bytes_per_key", peak_bytes(ours) / keys, 16)])


def indexer_suite(seconds: float) -> Iterator[Result]:
    for work, inputs, share in _int8_cases():
        yield compare(work, _indexer(inputs), inputs, seconds, _INT8_SPEEDUP, share)
    inputs = _inputs([4096], 4096)
    yield compare("int8, prefill of 4096", _indexer(inputs), inputs, seconds, _INT8_SPEEDUP)
    inputs = _inputs([_LONGEST], heads=32)
    yield compare(f"int8, {_LONGEST} keys, 32 heads", _indexer(inputs), inputs, seconds)

    inputs = _inputs([_LONGEST])
    if "avx2" in extension.USABLE_ISAS:
        with extension.forced_isa("avx2"):
            work = f"int8, {_LONGEST} keys, avx2 forced"
            forced = compare(work, _indexer(inputs), inputs, seconds, None, _INT8_SHARE)
        yield forced
    yield on_two_threads(f"int8, {_LONGEST} keys", _indexer(inputs), seconds)

    for name, dtype in (("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)):
        for keys in (32768, _LONGEST):
            inputs = _inputs([keys], dtype=dtype)
            work = f"{name}, {keys} keys"
            yield compare(work, _indexer(inputs), inputs, seconds, _FLOAT_SPEEDUP, _FLOAT_SHARE)
    yield from (mxfp4_against_int8(keys, seconds) for keys in (4096, 32768, _LONGEST))
    yield _scratch()


def decode_suite(seconds: float) -> Iterator[Result]:
    for work, inputs, share in _int8_cases():
        yield compare(work, _decode(inputs), inputs, seconds, _INT8_SPEEDUP, share)


def scores_suite(seconds: float) -> Iterator[Result]:
    inputs = _inputs([_LONGEST])
    ours = partial(npu_ops.lightning_indexer_scores, **inputs, backend="cpu")
    yield compare(f"int8, {_LONGEST} keys", ours, inputs, seconds, speedup=None)
