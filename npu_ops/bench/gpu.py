"""The triton back end against torch.compile. Every contender replays from a CUDA graph."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops import testing
from npu_ops.bench import gpu_baselines
from npu_ops.bench.attention import LATENT, PAGE_SIZE, ROPE, SCALE
from npu_ops.bench.quantisation import token_formula
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work, best_times

DECODES = ((1, 131072), (16, 32768), (64, 65536))  # requests, and keys in each
K, MLA_CONTEXT = 2048, 8192
_LEAST_TURNS = 15


def median_times(contenders: Mapping[str, Work], seconds: float) -> dict[str, float]:
    """Device time from a cold L2. Reading flushes it, so no write-back falls on the contender."""
    flush = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, work in contenders.items():
        work()  # compiles
        with torch.cuda.graph(graphs[name]):
            work()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end, turns = time.perf_counter() + seconds, 0
    while turns < _LEAST_TURNS or time.perf_counter() < end:
        for name, graph in graphs.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.max()
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) / 1e3)
        turns += 1
    return {name: statistics.median(each) for name, each in times.items()}


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written a second, by a copy of 1 GiB."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    # In a graph, copy_ goes to the copy engines, which are slower than a kernel.
    copies = {
        "copy_": partial(target.copy_, source),
        "kernel": partial(torch.neg, source, out=target),
    }
    return 2 * int(source.nbytes) / min(median_times(copies, 0).values())


def _compare(
    work: str, ours: Work, baselines: Mapping[str, Work], seconds: float, *target: float
) -> Result:
    return against_fastest(
        work, median_times({"ours": ours, **baselines}, seconds), baselines, *target
    )


def _with_bandwidth(result: Result, moved: int, *target: float) -> Result:
    assert result.seconds is not None
    result.figures.append(
        Figure("share_of_limit", moved / result.seconds / copy_bandwidth(), *target)
    )
    return result


def indexer_inputs(
    requests: int, keys: int, dtype: torch.dtype = torch.int8, tokens: int = 1
) -> dict[str, Any]:
    given = testing.indexer_inputs([PAGE_SIZE] * requests, tokens, dtype=dtype, device="cuda")
    pages = requests * keys // PAGE_SIZE
    key = torch.randn(pages, PAGE_SIZE, 1, 128, dtype=torch.bfloat16, device="cuda")
    given["key"] = (key * 30).clamp(-127, 127).to(dtype) if dtype == torch.int8 else key.to(dtype)
    if "key_scale" in given:
        given["key_scale"] = (torch.rand(pages, PAGE_SIZE, 1, device="cuda") + 0.5).to(
            given["key_scale"].dtype
        )
    given["block_table"] = torch.randperm(pages, dtype=torch.int32, device="cuda").view(
        requests, -1
    )
    given["key_lens"].fill_(keys)
    return given


def _name(dtype: torch.dtype, requests: int, keys: int) -> str:
    return f"{str(dtype).removeprefix('torch.')}, {requests} x {keys // 1024}K keys"


def _waited_for(work: Work) -> None:
    work()
    torch.cuda.synchronize()


def indexer_suite(seconds: float) -> Iterator[Result]:
    for shape in DECODES:
        given = indexer_inputs(*shape)
        ours = partial(npu_ops.lightning_indexer, **given)
        yield _compare(
            _name(torch.int8, *shape), ours, gpu_baselines.indexers(given, K), seconds, 4, 6
        )
    for dtype in (torch.float8_e4m3fn, torch.bfloat16):
        ours = partial(npu_ops.lightning_indexer, **indexer_inputs(*DECODES[-1], dtype))
        yield _compare(_name(dtype, *DECODES[-1]), ours, {}, seconds)
    ours = partial(npu_ops.lightning_indexer, **indexer_inputs(1, 4096, tokens=4096))
    yield _compare("int8, prefill of 4096", ours, {}, seconds)
    ours = partial(npu_ops.lightning_indexer, **indexer_inputs(*DECODES[0]))
    wall = best_times({"ours": partial(_waited_for, ours)}, seconds)["ours"]
    yield Result(f"{_name(torch.int8, *DECODES[0])}, wall time with no graph", [], wall)


def scores_suite(seconds: float) -> Iterator[Result]:
    for dtype in (torch.int8, torch.float8_e4m3fn, torch.bfloat16):
        given = indexer_inputs(*DECODES[-1], dtype)
        ours = partial(npu_ops.lightning_indexer_scores, **given)
        moved = sum(given[x].nbytes for x in ("key", "key_scale") if x in given) + ours().nbytes
        targets = (0.85, 0.95) if dtype == torch.int8 else ()
        yield _with_bandwidth(
            _compare(_name(dtype, *DECODES[-1]), ours, {}, seconds), moved, *targets
        )


def topk_suite(seconds: float) -> Iterator[Result]:
    def compared(work: str, scores: Tensor, target: float) -> Result:
        baseline = {"torch.topk": partial(torch.topk, scores, K)}
        return _compare(work, partial(npu_ops.topk, scores, K), baseline, seconds, target)

    for shape in DECODES:
        yield compared(_name(torch.float32, *shape), torch.randn(shape, device="cuda"), 2.5)
    normal = torch.randn(DECODES[1], device="cuda")
    awkward = {
        "99% tied": (normal - 2.33).relu(),
        "rising": normal.sort().values,
        "clustered": 1 + normal.abs() / 4000,
    }
    for name, scores in awkward.items():
        yield compared(f"{_name(torch.float32, *DECODES[1])}, {name}", scores, 1)


def _quant_suite(
    op: Callable[..., Any], formula: Any, work: str, target: tuple[float, ...], seconds: float
) -> Iterator[Result]:
    x = torch.randn(16384, 7168, dtype=torch.bfloat16, device="cuda")
    baseline = (
        {}
        if formula is None
        else {"torch.compile": partial(torch.compile(formula, dynamic=False), x)}
    )
    moved = x.nbytes + sum(each.nbytes for each in op(x))
    yield _with_bandwidth(
        _compare(f"{work}, 16384 x 7168", partial(op, x), baseline, seconds), moved, *target
    )


def mla_inputs(requests: int, heads: int, packed: bool) -> tuple[dict[str, Any], Tensor, Tensor]:
    """Return the op's keywords; and for a baseline the query, and the cache in bfloat16."""
    pages = requests * MLA_CONTEXT // PAGE_SIZE
    query, rows = (
        torch.randn(*shape, LATENT + ROPE, dtype=torch.bfloat16, device="cuda")
        for shape in ((requests, 1, heads), (pages, PAGE_SIZE, 1))
    )
    views = npu_ops.PackedViews(rows[..., :LATENT], None, rows[..., LATENT:])  # type: ignore[arg-type]
    if packed:
        views = npu_ops.packed_views(
            rows.new_empty(pages, PAGE_SIZE, 1, 656, dtype=torch.uint8), "flashmla"
        )
        slots, flat = torch.arange(pages * PAGE_SIZE, device="cuda"), rows.flatten(0, 1)
        assert views.rope is not None
        npu_ops.write_quantised_cache(views.values, views.scales, slots, flat[..., :LATENT])
        npu_ops.write_cache(views.rope, slots, flat[..., LATENT:])
    given = {
        "query": query[..., :LATENT],
        "query_rope": query[..., LATENT:],
        "key": views.values,
        "value": views.values,
        "key_scale": views.scales,
        "key_rope": views.rope,
        "indices": torch.rand(requests, 1, 1, MLA_CONTEXT, device="cuda").topk(K).indices.int(),
        "scale": SCALE,
        "block_table": torch.randperm(pages, dtype=torch.int32, device="cuda").view(requests, -1),
        "key_lens": torch.full((requests,), MLA_CONTEXT, device="cuda"),
    }
    return given, query, rows


def attention_suite(seconds: float) -> Iterator[Result]:
    for requests, heads, packed in (
        (64, 128, False),
        (64, 128, True),
        (64, 16, False),
        (1, 128, False),
    ):
        given, query, rows = mla_inputs(requests, heads, packed)
        work = f"{requests} x {heads} heads x {K} {'656-byte' if packed else 'bfloat16'} rows"
        is_main = (requests, heads, packed) == (64, 128, False)
        baselines = (
            gpu_baselines.attentions(query, rows, given["block_table"], given["indices"])
            if is_main
            else {}
        )
        result = _compare(work, partial(npu_ops.sparse_attention, **given), baselines, seconds, 2)
        assert result.seconds is not None
        rate = 2e-12 * requests * heads * K * (2 * LATENT + ROPE) / result.seconds
        result.figures.append(Figure("tflops", rate, aim=410 if is_main else None))
        yield result


_BLOCKS = partial(npu_ops.npu_dynamic_block_quant, dst_type=torch.float8_e4m3fn, row_block_size=128)
SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "lightning_indexer": indexer_suite,
    "lightning_indexer_scores": scores_suite,
    "topk": topk_suite,
    "per_token_quant": partial(_quant_suite, npu_ops.per_token_quant, token_formula, "fp8", (0.9,)),
    "npu_dynamic_block_quant": partial(_quant_suite, _BLOCKS, None, "fp8 in 128 x 128", ()),
    "npu_dynamic_quant": partial(_quant_suite, npu_ops.npu_dynamic_quant, None, "int8", ()),
    "sparse_attention": attention_suite,
}
