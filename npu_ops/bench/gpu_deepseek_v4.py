"""DeepSeek-V4's kernels on a GPU. Each case is built on any device, so a CPU can check it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.bench import compressor, gpu_libraries
from npu_ops.bench.gpu_inputs import PAGE_SIZE, shuffled_table
from npu_ops.bench.gpu_timing import compared
from npu_ops.bench.results import Figure, Result
from npu_ops.bench.timing import Work
from npu_ops.formats.packed import FORMATS

Case = tuple[Work, dict[str, Work]]  # ours, and the baselines

_WIDTH, _WINDOW, _RATIO, _INDEX_HEADS, _INDEX_WIDTH = 512, 128, 4, 64, 128
_SCALE, _CONTEXT = _WIDTH**-0.5, 32768
# Requests, tokens, heads, k, and whether the rows are of 584 bytes.
ATTENTIONS = (
    *((requests, 1, 64, 512, True) for requests in (1, 16, 64)),
    *((requests, 1, 128, 1024, True) for requests in (1, 16, 64)),
    (128, 2, 64, 512, True),
    (128, 2, 128, 1024, True),
    (1, 4096, 64, 512, False),
    (1, 4096, 128, 1024, False),
)
# Requests, tokens, the context's tokens in units of 1024, and the rounding.
INDEXERS = (
    (1, 1, 1024, "fast"),
    (16, 1, 128, "fast"),
    (64, 1, 256, "fast"),
    (64, 2, 256, "fast"),
    (1, 2048, 128, "fast"),
    (64, 1, 256, "fp32"),
    (1, 2048, 128, "fp32"),
)


def _packed_cache(format: str, rows: int, width: int) -> tuple[Tensor, npu_ops.PackedViews]:
    """Return the bytes and their views. FlashMLA wants pages a multiple of 576 bytes apart."""
    size = PAGE_SIZE * FORMATS[format].row_bytes
    padding = -size % 576 if format == "flashmla_v4" else 0
    pages = torch.zeros(rows // PAGE_SIZE, size + padding, dtype=torch.uint8)
    cache = pages[:, :size].unflatten(1, (PAGE_SIZE, 1, -1))
    views, values = npu_ops.packed_views(cache, format), torch.randn(rows, 1, width).bfloat16()
    npu_ops.write_packed_cache(views, torch.arange(rows), values)
    return cache, views


def attention_case(
    requests: int, tokens: int, heads: int, k: int, packed: bool, context: int = _CONTEXT
) -> Case:
    """FlashMLA is given slots that were looked up beforehand, and for floats one joint cache."""
    query = torch.randn(requests, tokens, heads, _WIDTH, dtype=torch.bfloat16)
    sinks, entries = torch.randn(heads), context // _RATIO
    kept = -(-(tokens + _WINDOW) // PAGE_SIZE) * PAGE_SIZE  # the window's older pages are freed
    window_table = shuffled_table(requests, kept)
    window_table = torch.nn.functional.pad(window_table, ((context - kept) // PAGE_SIZE, 0))
    table, sizes = shuffled_table(requests, entries), [requests * kept, requests * entries]
    indices = torch.rand(requests, tokens, 1, (context - tokens) // _RATIO).topk(k).indices.int()
    latest = torch.arange(context - tokens, context)[:, None] + torch.arange(1 - _WINDOW, 1)
    slots = [
        npu_ops.positions_to_slots(positions, pages, PAGE_SIZE)[:, :, 0].int()
        for positions, pages in (
            (latest[None, :, None].expand(requests, -1, -1, -1), window_table),
            (indices, table),
        )
    ]
    theirs = partial(gpu_libraries.attention, query, scale=_SCALE, attn_sink=sinks)
    caches: Any
    if packed:
        memory, caches = zip(*(_packed_cache("flashmla_v4", n, _WIDTH) for n in sizes), strict=True)
        extra = {"extra_k_cache": memory[1], "extra_indices_in_kvcache": slots[1]}
        baselines = theirs(memory[0], slots[0], **extra)
    else:
        rows = torch.randn(sum(sizes), 1, _WIDTH, dtype=torch.bfloat16)
        caches = [x.unflatten(0, (-1, PAGE_SIZE)) for x in rows.split(sizes)]
        joined = torch.cat([slots[0], slots[1] + sizes[0]], 2)
        baselines = theirs(rows[None], joined)
    given = {"compressed": caches[1], "indices": indices, "compress_ratio": _RATIO, "sinks": sinks}
    given |= {"window_table": window_table, "block_table": table}
    given["key_lens"] = table.new_full((requests,), context)
    return partial(npu_ops.compressed_attention, query, caches[0], _SCALE, **given), baselines


def indexer_case(
    requests: int, tokens: int, context: int, k: int = 512, rounding: str = "fast"
) -> Case:
    """DeepGEMM has FP4 only on Blackwell, so the baseline is our own kernel for fp8."""
    keys, query = context // _RATIO, torch.randn(requests, tokens, _INDEX_HEADS, _INDEX_WIDTH)
    given: dict[str, Any] = {"weights": torch.randn(query.shape[:3]), "compress_ratio": _RATIO}
    given |= {"block_table": shuffled_table(requests, keys), "top_k": k, "sorted": False}
    given |= {"key_lens": torch.full((requests,), context, dtype=torch.int32), "rounding": rounding}

    def select(format: str, query: Tensor, scale: Tensor | None) -> Work:
        values, scales, _ = _packed_cache(format, requests * keys, _INDEX_WIDTH)[1]
        options = given | {"query_scale": scale, "key_scale": scales}
        return partial(npu_ops.lightning_indexer, query, values, **options)

    in_fp8 = select("deepgemm_index", query.to(torch.float8_e4m3fn), None)
    return select("mxfp4_index", *npu_ops.mxfp4_quant(query)), {"ours, fp8 keys": in_fp8}


def compressor_case(position: int, problem: compressor.Problem) -> Case:
    device = torch.empty(0).device
    given = compressor.Problem(*(x.to(device, copy=True) for x in problem))
    ours = given._replace(cache=given.cache.clone())
    formula = compressor.step_formula if len(given.values) == 1 else compressor.prefill_formula

    def in_pytorch(run: Callable[..., None]) -> Tensor:
        with device:
            run(position, given)
        return given.cache

    torch.compiler.reset()  # or the cases would pass its limit on recompilations
    forms = {"eager": formula, "torch.compile": torch.compile(formula, dynamic=False)}
    baselines: dict[str, Work] = {name: partial(in_pytorch, run) for name, run in forms.items()}
    return partial(npu_ops.compress, **compressor.our_arguments(position, ours)), baselines


def _timed(work: str, case: Callable[[], Case], seconds: float, *target: float) -> Result:
    with torch.device("cuda"):
        ours, baselines = case()
    return compared(work, ours, baselines, seconds, *target)


def attention_suite(seconds: float) -> Iterator[Result]:
    for shape in ATTENTIONS:
        requests, tokens, heads, k, packed = shape
        rows = f"{_WINDOW} + {k} {'584-byte' if packed else 'bfloat16'} rows"
        work = f"{requests} x {tokens} tokens x {heads} heads, {rows}"
        result = _timed(work, partial(attention_case, *shape), seconds, 0.8)
        assert result.seconds is not None
        operations = 4 * requests * tokens * heads * (_WINDOW + k) * _WIDTH
        result.figures.append(Figure("tflops", operations / result.seconds / 1e12))
        yield result


def indexer_suite(seconds: float) -> Iterator[Result]:
    for requests, tokens, context, rounding in INDEXERS:
        work = f"{requests} x {tokens} tokens x {context // _RATIO}K MXFP4 keys, {rounding}"
        case = partial(indexer_case, requests, tokens, context << 10, rounding=rounding)
        yield _timed(work, case, seconds)


def compressor_suite(seconds: float) -> Iterator[Result]:
    for work, position, problem in compressor.cases():
        yield _timed(work, partial(compressor_case, position, problem), seconds)
