"""An Ascend back end on its device, against the vendor's operator called with ready arguments."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import npu_ops
from npu_ops import testing
from npu_ops.bench.results import Result, against_fastest
from npu_ops.bench.timing import Work, best_times
from npu_ops.errors import BackendUnavailable

# Requests, tokens a request and keys a request.
DECODES = ((1, 1, 131072), (4, 2, 65536), (64, 1, 4096))
TOKENS = (1, 4096)
_WIDTH = 7168
_CALLS_A_WAIT = 10


class Case(NamedTuple):
    work: str
    ours: Callable[..., object]  # takes backend=
    operator: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def _indexer_cases(op: str, device: str) -> Iterator[Case]:
    is_decode = op == "lightning_indexer_decode"
    for dtype in (torch.int8,) if is_decode else (torch.int8, torch.bfloat16):
        for requests, tokens, keys in DECODES:
            given = testing.indexer_inputs(
                [keys] * requests, tokens, dtype=dtype, layout="TND", device=device
            )
            options = {
                "actual_seq_lengths_query": given["query_lens"].cumsum(0).int(),
                "actual_seq_lengths_key": given["key_lens"],
                "block_table": given["block_table"],
                "layout_query": "TND",
                "layout_key": "PA_BSND",
            }
            if dtype == torch.int8:
                operator = "npu_quant_lightning_indexer"
                factors = [given["weights"], given["query_scale"], given["key_scale"], 0, 0]
                keywords = (
                    testing.decode_inputs(given) if is_decode else given | {"rounding": "ascend"}
                )
            else:
                operator, factors = "npu_lightning_indexer", [given["weights"].to(dtype)]
                keywords = given | {"weights": factors[0]}
            work = (
                f"{str(dtype).removeprefix('torch.')}, {requests} x {tokens} tokens x {keys} keys"
            )
            ours = partial(getattr(npu_ops, op), **keywords)
            yield Case(work, ours, operator, (given["query"], given["key"], *factors), options)


def _quant_cases(op: str, device: str) -> Iterator[Case]:
    for tokens in TOKENS:
        x = torch.randn(tokens, _WIDTH).to(device, torch.bfloat16)
        yield Case(f"int8, {tokens} x {_WIDTH}", partial(getattr(npu_ops, op), x), op, (x,), {})


CASES = {
    "lightning_indexer": _indexer_cases,
    "lightning_indexer_decode": _indexer_cases,
    "npu_dynamic_block_quant": _quant_cases,
    "npu_dynamic_quant": _quant_cases,
}


def suite(op: str, backend: str, device: str, seconds: float) -> Iterator[Result]:
    vendor = importlib.import_module("torch_npu")

    def waited_for(work: Work) -> None:
        for _ in range(_CALLS_A_WAIT):
            work()
        vendor.npu.synchronize()

    for case in CASES[op](op, device):
        ours = partial(case.ours, backend=backend)
        try:
            ours()  # the first call may compile
        except BackendUnavailable as error:
            yield Result(f"{case.work}: {error}", [])
            continue
        contenders = {"ours": partial(waited_for, ours)}
        try:
            baseline = partial(getattr(vendor, case.operator), *case.arguments, **case.options)
            baseline()
            contenders[case.operator] = partial(waited_for, baseline)
        except (AttributeError, RuntimeError):
            pass  # this torch_npu or its CANN lacks it, which is when our own kernel matters
        times = {
            name: time / _CALLS_A_WAIT for name, time in best_times(contenders, seconds).items()
        }
        yield against_fastest(case.work, times, set(times) - {"ours"})
