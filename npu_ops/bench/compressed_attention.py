"""DeepSeek-V4's attention over two caches, against the fastest that PyTorch can do."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import npu_ops
from npu_ops.bench.attention import FP8_VALUES
from npu_ops.bench.results import Result, against_fastest
from npu_ops.bench.timing import best_times

_WIDTH, _QUANTISED, _WINDOW, _PAGE_SIZE, _TOKENS = 512, 448, 128, 128, 131072
_SCALE = _WIDTH**-0.5
_SELECTIONS = 32  # calls take turns among them, so that the rows come from memory, as in a model

Attend = Callable[[Tensor | None], Tensor]  # the chosen entries, or None for all -> [heads, 512]


class Problem(NamedTuple):
    """One query, whose window is exactly the last page."""

    query: Tensor  # [heads, 512]
    sinks: Tensor
    window: Tensor  # [1, page_size, 1, 512] in bfloat16, or 640 packed bytes
    entries: Tensor  # likewise, with more pages
    table: Tensor  # [pages], for the entries
    ratio: int


def problem(heads: int, ratio: int, packed: bool, tokens: int = _TOKENS) -> Problem:
    generator, pages = torch.Generator().manual_seed(0), tokens // ratio // _PAGE_SIZE
    normal = partial(torch.randn, generator=generator)
    rows = normal(2, _PAGE_SIZE, 1, _WIDTH).bfloat16()
    if packed:
        memory = torch.zeros(2, _PAGE_SIZE, 1, 640, dtype=torch.uint8)
        slots = torch.arange(2 * _PAGE_SIZE)
        npu_ops.write_packed_cache(_as_cache(memory), slots, rows.flatten(0, 1))
        rows = memory
    table = torch.randperm(pages, generator=generator, dtype=torch.int32)
    query, sinks = normal(heads, _WIDTH).bfloat16(), normal(heads)
    return Problem(query, sinks, rows[:1], rows[1].repeat(pages, 1, 1, 1), table, ratio)


def _as_cache(rows: Tensor) -> Tensor | npu_ops.PackedViews:
    return npu_ops.packed_views(rows, "ascend_v4") if rows.dtype == torch.uint8 else rows


def ours(given: Problem) -> Attend:
    tokens = given.table.numel() * _PAGE_SIZE * given.ratio
    options: dict[str, Any] = {
        "compressed": _as_cache(given.entries),
        "compress_ratio": given.ratio,
        "window_table": torch.zeros(1, tokens // _PAGE_SIZE, dtype=torch.int32),
        "block_table": given.table[None],
        "key_lens": torch.tensor([tokens]),
        "sinks": given.sinks,
        "backend": "cpu",
    }
    query, window = given.query[None, None], _as_cache(given.window)

    def attend(chosen: Tensor | None) -> Tensor:
        indices = None if chosen is None else chosen.view(1, 1, 1, -1)
        out: Tensor = npu_ops.compressed_attention(
            query, window, _SCALE, indices=indices, **options
        )
        return out[0, 0]

    return attend


def _gather(given: Problem, chosen: Tensor | None, dtype: torch.dtype) -> Tensor:
    if chosen is None:
        entries = given.entries.index_select(0, given.table).flatten(0, 2)
    else:
        pages = given.table.index_select(0, chosen // _PAGE_SIZE)
        slots = pages * _PAGE_SIZE + chosen % _PAGE_SIZE
        entries = given.entries.flatten(0, 2).index_select(0, slots)
    rows = torch.cat([given.window.flatten(0, 2), entries])
    if rows.dtype != torch.uint8:
        return rows.to(dtype)
    keys = torch.empty(len(rows), _WIDTH, dtype=dtype)
    values = FP8_VALUES.to(dtype).index_select(0, rows[:, 128:576].int().view(-1))
    scales = rows[:, 576:583].view(torch.float8_e8m0fnu).to(dtype)
    torch.mul(values.view(-1, 7, 64), scales[..., None], out=keys[:, :_QUANTISED].view(-1, 7, 64))
    keys[:, _QUANTISED:] = rows[:, :128].view(torch.bfloat16)
    return keys


def baselines(given: Problem) -> dict[str, Attend]:
    """They skip checks, -1 and the causal mask."""

    def attend(form: str, dtype: torch.dtype, chosen: Tensor | None) -> Tensor:
        query, keys = given.query.to(dtype), _gather(given, chosen, dtype)
        if form == "sdpa":  # the sink is a key of zeros, with its logit in the mask
            rows = torch.nn.functional.pad(keys, (0, 0, 0, 1))[None, None]
            mask = torch.nn.functional.pad(given.sinks.to(dtype)[:, None], (len(keys), 0))
            return scaled_dot_product_attention(query[None, None], rows, rows, mask)[0, 0]
        logits = query @ keys.T if form == "matmuls" else (keys @ query.T).T
        weights = torch.cat([logits * _SCALE, given.sinks.to(dtype)[:, None]], 1).softmax(-1)
        return weights[:, :-1] @ keys

    return {
        f"{str(dtype).removeprefix('torch.')} {form}": partial(attend, form, dtype)
        for form in ("matmuls", "matmuls, keys first", "sdpa")
        for dtype in (torch.bfloat16, torch.float32)
    }


def _compare(work: str, given: Problem, k: int | None, seconds: float) -> Result:
    generator, entries = torch.Generator().manual_seed(1), given.table.numel() * _PAGE_SIZE
    shuffles = (torch.randperm(entries, generator=generator).int() for _ in range(_SELECTIONS))
    selections = cycle([None if k is None else each[:k] for each in shuffles])

    def in_turn(attend: Attend) -> Tensor:
        return attend(next(selections))

    others = {name: partial(in_turn, each) for name, each in baselines(given).items()}
    trial = best_times(others, 0)
    finalists = {name: others[name] for name in sorted(trial, key=trial.__getitem__)[:3]}
    times = best_times({"ours": partial(in_turn, ours(given))} | finalists, seconds)
    return against_fastest(work, times, finalists, 1.25)


def suite(seconds: float) -> Iterator[Result]:
    for heads, ratio, k in ((64, 4, 512), (128, 4, 1024), (64, 128, None)):
        for packed in (False, True):
            taken = (
                f"{_WINDOW} + {k or _TOKENS // ratio} {'640-byte' if packed else 'bfloat16'} rows"
            )
            work = f"{heads} heads, ratio {ratio}, {taken}"
            yield _compare(work, problem(heads, ratio, packed), k, seconds)
