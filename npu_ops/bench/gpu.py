"""The triton back end against DeepGEMM, FlashInfer and FlashMLA, or else against PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import npu_ops
from npu_ops.bench import gpu_baselines, gpu_deepseek_v4, gpu_libraries
from npu_ops.bench.attention import LATENT, ROPE
from npu_ops.bench.gpu_inputs import K, attention_inputs, indexer_inputs
from npu_ops.bench.gpu_timing import compared, copy_bandwidth, median_times, wall_times
from npu_ops.bench.quantisation import token_formula
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work

FP8 = torch.float8_e4m3fn
# Each has the shapes with a target, and then some between them. Keys are in units of 1024.
SELECTIONS = ((1, 128), (16, 32), (64, 64), (256, 8), (2048, 64)), ((4, 16), (140, 24), (700, 4))
# Requests, tokens, keys, and then heads and whether the lengths are ragged.
INDEXERS: Any = (
    ((1, 1, 128), (16, 1, 32), (64, 1, 64), (64, 2, 64), (256, 1, 8), (1, 4096, 4), (1, 2048, 64)),
    ((5, 2, 20), (40, 1, 48, 64, True), (100, 2, 16, 32, True), (1, 512, 24), (1, 1024, 16, 32)),
)
# Requests, tokens, heads, keys, and whether the rows are of 656 bytes.
ATTENTIONS = (
    (
        *((1, 1, 128, 8, True), (16, 1, 128, 8, True), (64, 1, 128, 8, True)),
        *((128, 2, 128, 8, True), (64, 1, 64, 8, True), (1, 64, 128, 32, False)),
        (1, 4096, 128, 32, False),
    ),
    ((5, 2, 128, 8, True), (72, 1, 128, 8, True), (64, 1, 16, 8, True), (1, 300, 64, 8, False)),
)
_FAST: dict[str, Any] = {"rounding": "fast", "sorted": False}


def _with_bandwidth(result: Result, moved: int, *target: float) -> Result:
    assert result.seconds is not None
    result.figures.append(
        Figure("share_of_limit", moved / result.seconds / copy_bandwidth(), *target)
    )
    return result


def _without_a_graph(
    work: str, ours: Work, baselines: Mapping[str, Work], seconds: float
) -> Result:
    times = wall_times({"ours": ours, **baselines}, seconds)
    result = against_fastest(f"{work}, with no graph", times, baselines)
    result.figures.append(Figure("microseconds", times["ours"] * 1e6, 80, 40))
    return result


def indexer_suite(seconds: float) -> Iterator[Result]:
    for shapes, target in zip(INDEXERS, ((1.0, 1.5), ()), strict=True):
        for requests, tokens, keys, *more in shapes:
            work = f"{requests} x {tokens} tokens x {keys}K keys"
            work += f", {more[0]} heads{', ragged' * (len(more) > 1)}" if more else ""
            given, cache = indexer_inputs(requests, tokens, keys << 10, FP8, *more)
            ours = partial(npu_ops.lightning_indexer, **given)
            baselines = gpu_libraries.indexer(given, cache, K)
            if baselines or tokens > 1:
                yield compared(f"{work}, fast", partial(ours, **_FAST), baselines, seconds, *target)
            else:
                yield compared(
                    f"{work}, fast",
                    partial(ours, **_FAST),
                    gpu_baselines.indexers(given, K),
                    seconds,
                )
            if requests * tokens == 1:
                yield _without_a_graph(f"{work}, fast", partial(ours, **_FAST), baselines, seconds)
            if target:
                yield compared(f"{work}, default", ours, {}, seconds)
                given, _ = indexer_inputs(requests, tokens, keys << 10, torch.int8)
                yield compared(
                    f"{work}, int8", partial(npu_ops.lightning_indexer, **given), {}, seconds
                )
    yield from gpu_deepseek_v4.indexer_suite(seconds)


def scores_suite(seconds: float) -> Iterator[Result]:
    for dtype in (torch.int8, FP8, torch.bfloat16):
        given, _ = indexer_inputs(64, 1, 65536, dtype)
        ours = partial(npu_ops.lightning_indexer_scores, **given)
        moved = sum(x.nbytes for x in (given["key"], given["key_scale"], ours()) if x is not None)
        result = compared(f"{str(dtype).removeprefix('torch.')}, 64 x 64K keys", ours, {}, seconds)
        yield _with_bandwidth(result, moved, *((0.85, 0.95) if dtype == torch.int8 else ()))


def topk_suite(seconds: float) -> Iterator[Result]:
    def selected(work: str, scores: torch.Tensor, *target: float) -> Iterator[Result]:
        baselines = gpu_libraries.topk(scores, K) or {
            "torch.topk": partial(torch.topk, scores, K, sorted=False)
        }
        ours = {
            "ours": partial(npu_ops.topk, scores, K, sorted=False),
            "sorted": partial(npu_ops.topk, scores, K),
        }
        times = median_times(ours | baselines, seconds)
        for name in baselines:
            yield against_fastest(
                work, times, [name], *(() if name == gpu_libraries.ANY_TIES else target)
            )
        yield Result(f"{work}, sorted", [], times["sorted"])

    for shapes, target in zip(SELECTIONS, ((1.0,), ()), strict=True):
        for rows, keys in shapes:
            yield from selected(
                f"{rows} x {keys}K", torch.randn(rows, keys << 10, device="cuda"), *target
            )
    normal = torch.randn(16, 32768, device="cuda")
    awkward = {"99% tied": (normal - 2.33).relu(), "rising": normal.sort().values}
    for name, scores in (awkward | {"clustered": 1 + normal.abs() / 4000}).items():
        yield from selected(f"16 x 32K, {name}", scores)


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
        compared(f"{work}, 16384 x 7168", partial(op, x), baseline, seconds), moved, *target
    )


def attention_suite(seconds: float) -> Iterator[Result]:
    for shapes, target in zip(ATTENTIONS, ((0.9, 1.1), ()), strict=True):
        for requests, tokens, heads, keys, packed in shapes:
            given, query, cache, slots = attention_inputs(
                requests, tokens, heads, keys << 10, packed
            )
            rows = "656-byte" if packed else "bfloat16"
            work = f"{requests} x {tokens} tokens x {heads} heads, {rows} rows"
            ours, baselines = (
                partial(npu_ops.sparse_attention, **given),
                gpu_libraries.attention(query, cache, slots),
            )
            if baselines or packed or tokens > 512:
                result = compared(work, ours, baselines, seconds, *target)
            else:
                result = compared(
                    work, ours, gpu_baselines.attentions(query, cache, slots), seconds
                )
            assert result.seconds is not None
            operations = 2 * requests * tokens * heads * K * (2 * LATENT + ROPE)
            result.figures.append(Figure("tflops", operations / result.seconds / 1e12))
            yield result
            if requests * tokens == 1:
                yield _without_a_graph(work, ours, baselines, seconds)


_BLOCKS = partial(npu_ops.npu_dynamic_block_quant, dst_type=torch.float8_e4m3fn, row_block_size=128)
SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "lightning_indexer": indexer_suite,
    "lightning_indexer_scores": scores_suite,
    "topk": topk_suite,
    "per_token_quant": partial(_quant_suite, npu_ops.per_token_quant, token_formula, "fp8", (0.9,)),
    "npu_dynamic_block_quant": partial(_quant_suite, _BLOCKS, None, "fp8 in 128 x 128", ()),
    "npu_dynamic_quant": partial(_quant_suite, npu_ops.npu_dynamic_quant, None, "int8", ()),
    "sparse_attention": attention_suite,
    "compressed_attention": gpu_deepseek_v4.attention_suite,
    "compress": gpu_deepseek_v4.compressor_suite,
}
