"""Runs every op on every usable back end, and compares it with the reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

import npu_ops
from npu_ops import dispatch, testing
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.cli.table import print_table
from npu_ops.layout import LAYOUTS
from npu_ops.ops.indexer_inputs import DTYPES

_KEY_LENS, _TOP_K = (2500, 0, 131), 256


def _indexer_cases(device: str) -> Iterator[dict[str, Any]]:
    """V3.2's shape on pages, and an odd one on dense keys, for each dtype and rounding."""
    kinds = [(dtype, "fp32") for dtype in DTYPES] + [(torch.int8, "ascend")]
    for seed, (dtype, rounding) in enumerate(kinds):
        shared: dict[str, Any] = {"dtype": dtype, "seed": seed, "device": device}
        odd = {"heads": 5, "head_dim": 37, "layout": LAYOUTS[seed % 3], "page_size": None}
        for options in (shared, shared | odd):
            inputs = testing.indexer_inputs(_KEY_LENS, (2, 1, 3), **options)
            yield inputs | {"rounding": rounding}


def _expected_scores(inputs: dict[str, Any]) -> torch.Tensor:
    return npu_ops.lightning_indexer_scores(**inputs, backend="reference")


def _check_indexer(backend: str, device: str) -> None:
    for inputs in _indexer_cases(device):
        indices = npu_ops.lightning_indexer(**inputs, top_k=_TOP_K, backend=backend)
        testing.assert_valid_selection(indices, _expected_scores(inputs))


def _check_scores(backend: str, device: str) -> None:
    for inputs in _indexer_cases(device):
        scores = npu_ops.lightning_indexer_scores(**inputs, backend=backend)
        testing.assert_scores_close(scores, _expected_scores(inputs))


def _check_decode(backend: str, device: str) -> None:
    inputs = testing.indexer_inputs(_KEY_LENS, 2, layout="TND", device=device)
    indices = npu_ops.lightning_indexer_decode(**testing.decode_inputs(inputs), backend=backend)
    testing.assert_valid_selection(indices, _expected_scores(inputs | {"rounding": "ascend"}))


def _check_topk(backend: str, device: str) -> None:
    distinct = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0)).to(device)
    lengths = torch.tensor([20_000, 0, 100], device=device)
    for scores in (distinct, distinct.round(), distinct.log(), distinct.bfloat16()):
        for in_order in (True, False):
            actual, expected = (
                npu_ops.topk(scores, _TOP_K, lengths, sorted=in_order, backend=name)
                for name in (backend, "reference")
            )
            if not torch.equal(actual, expected):
                raise AssertionError(f"{int((actual != expected).sum())} positions differ")


CHECKS: dict[str, Callable[[str, str], None]] = {
    "lightning_indexer": _check_indexer,
    "lightning_indexer_decode": _check_decode,
    "lightning_indexer_scores": _check_scores,
    "topk": _check_topk,
}


def _variants(backend: str) -> Iterator[tuple[str, AbstractContextManager[None]]]:
    if backend == "cpu":
        for isa in extension.USABLE_ISAS:
            yield f"cpu ({isa})", extension.forced_isa(isa)
    else:
        yield backend, nullcontext()


def _outcome(op: str, backend: str, device: str) -> str:
    try:
        CHECKS[op](backend, device)
    except Exception as error:  # one failure must not hide the other rows
        return f"FAILED: {type(error).__name__}: {error}"
    return "ok"


def run() -> int:
    rows: list[tuple[str, str, str]] = []
    for name, backend in BACKENDS.items():
        if backend.device_type is None:
            continue  # the reference itself
        if reason := backend.unusable():
            print(f"The {name} back end is not usable: {reason}")
            continue
        for label, forced in _variants(name):
            with forced:
                ops = (op for op in dispatch.OPS if op in backend.kernels)
                rows += [(op, label, _outcome(op, name, backend.device_type)) for op in ops]
    if not rows:
        print("Only the reference is usable, so nothing was checked.")
        return 1
    print_table(("op", "back end", "against the reference"), rows)
    failed = sum(outcome != "ok" for _, _, outcome in rows)
    print(f"\n{len(rows) - failed} ok, {failed} failed")
    return 1 if failed else 0
