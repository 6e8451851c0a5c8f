from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops import testing
from npu_ops.cli.comparisons.target import REFERENCE, Case, Cases, Target, check_equal
from npu_ops.layout import LAYOUTS
from npu_ops.ops.indexer.inputs import DTYPES

_KEY_LENS, _TOP_K = (2500, 0, 131), 256
_DECODES = ((_KEY_LENS, 2), ((70_000, 1), 3))


def _indexer_inputs() -> Iterator[dict[str, Any]]:
    """V3.2's shape on pages and on dense keys, and an odd one, for each dtype and rounding."""
    kinds = [(dtype, "fp32") for dtype in DTYPES] + [(torch.int8, "ascend")]
    for seed, (dtype, rounding) in enumerate(kinds):
        dense = {"layout": LAYOUTS[seed % 3], "page_size": None}
        shapes: list[dict[str, Any]] = [{}, dense, dense | {"heads": 5, "head_dim": 37}]
        for shape in shapes:
            inputs = testing.indexer_inputs(_KEY_LENS, (2, 1, 3), dtype=dtype, seed=seed, **shape)
            yield inputs | {"rounding": rounding}


def _assert_selection(indices: Tensor, inputs: dict[str, Any], target: Target) -> None:
    scores = REFERENCE.run(npu_ops.lightning_indexer_scores, **inputs)
    if target.is_vendor:
        testing.assert_valid_selection(indices, scores, sorted=False, rtol=1e-2)
    else:
        always_fp16 = target.backend == "pypto" and inputs["rounding"] == "fp32"
        testing.assert_valid_selection(indices, scores, rtol=2e-3 if always_fp16 else 1e-4)


def _check_indexer(inputs: dict[str, Any], target: Target) -> None:
    _assert_selection(target.run(npu_ops.lightning_indexer, **inputs, top_k=_TOP_K), inputs, target)


def _check_scores(inputs: dict[str, Any], target: Target) -> None:
    op = npu_ops.lightning_indexer_scores
    testing.assert_scores_close(target.run(op, **inputs), REFERENCE.run(op, **inputs))


def _check_decode(key_lens: tuple[int, ...], tokens: int, target: Target) -> None:
    if target.backend == "cpu":  # long rows are for a device's tiles
        key_lens = tuple(min(keys, _KEY_LENS[0]) for keys in key_lens)
    inputs = testing.indexer_inputs(key_lens, tokens, layout="TND")
    indices = target.run(npu_ops.lightning_indexer_decode, **testing.decode_inputs(inputs))
    _assert_selection(indices, inputs | {"rounding": "ascend"}, target)


def _topk_cases() -> Iterator[Case]:
    distinct = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0))
    for scores in (distinct, distinct.round(), distinct.log(), distinct.bfloat16()):
        for in_order in (True, False):
            arguments = scores, _TOP_K, torch.tensor([20_000, 0, 100])
            yield partial(check_equal, npu_ops.topk, arguments, {"sorted": in_order})


CHECKS: dict[str, Cases] = {
    "lightning_indexer": lambda: (partial(_check_indexer, each) for each in _indexer_inputs()),
    "lightning_indexer_decode": lambda: (partial(_check_decode, *each) for each in _DECODES),
    "lightning_indexer_scores": lambda: (
        partial(_check_scores, each) for each in _indexer_inputs()
    ),
    "topk": _topk_cases,
}
