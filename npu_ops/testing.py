"""Input builders and comparators, for our tests and yours.

Back ends may round differently, so two nearly equal scores can swap. Compare a selection with
scores, through `assert_valid_selection`, rather than with another selection.
"""

import torch
from torch import Tensor

from npu_ops.ops.indexer.random_inputs import decode_inputs, indexer_inputs

__all__ = ["assert_scores_close", "assert_valid_selection", "decode_inputs", "indexer_inputs"]


def assert_scores_close(
    actual: Tensor, expected: Tensor, *, rtol: float = 1e-4, atol: float = 0.0
) -> None:
    """Assert that scores [..., n] agree, with their infinities and NaN in the same places.

    Head sums cancel, so `rtol` is relative to each row's largest finite score, not to each score.
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    actual, expected = actual.cpu().double(), expected.cpu().double()
    near = (actual - expected).abs() <= _tolerance(expected, rtol, atol)
    wrong = ~(near | (actual == expected) | (actual.isnan() & expected.isnan()))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} differ; at {list(at)}: {actual[at]}, expected {expected[at]}"
        )


def assert_valid_selection(
    indices: Tensor, scores: Tensor, *, sorted: bool = True, rtol: float = 1e-4, atol: float = 0.0
) -> None:
    """Assert that `indices` [..., k] is a top-k of `scores` [..., n], allowing for near ties.

    A score of -inf marks a key that the row does not see, as in `lightning_indexer_scores`. With
    `sorted=False` any order passes. The tolerance is that of `assert_scores_close`.
    """
    if indices.shape[:-1] != scores.shape[:-1]:
        raise AssertionError(
            f"indices {list(indices.shape)} do not fit scores {list(scores.shape)}"
        )
    indices, scores = indices.cpu().long(), scores.cpu().double()
    k, n = indices.shape[-1], scores.shape[-1]

    def require(holds: Tensor, fault: str) -> None:
        if not holds.all():
            *row, column = (~holds).nonzero()[0].tolist()
            raise AssertionError(f"row {row}, column {column}: {fault}")

    seen = scores != -torch.inf
    filled = torch.arange(k, device="cpu") < seen.sum(-1, keepdim=True)
    require((indices >= 0) & (indices < n) | ~filled, f"not a position from 0 to {n - 1}")
    require((indices == -1) | filled, "not -1, though the row sees no more keys")
    if n == 0 or k == 0:
        return
    chosen = indices.clamp(min=0)
    require(seen.gather(-1, chosen) | ~filled, "a key that the row does not see")
    times_chosen = torch.zeros_like(scores).scatter_add(-1, chosen, filled.double())
    require(times_chosen <= 1, "this key was chosen twice")

    slack = _tolerance(scores, rtol, atol)
    ranks = scores.masked_fill(scores.isnan(), -torch.inf)
    worst_so_far = ranks.gather(-1, chosen).cummin(-1).values
    left_out = ranks.masked_fill(times_chosen > 0, -torch.inf)
    require(left_out <= worst_so_far[..., -1:] + slack, "this key beats a chosen one")
    if sorted:
        in_order = ranks.gather(-1, chosen) <= worst_so_far + slack
        require(in_order | ~filled, "a better key after a worse one")


def _tolerance(scores: Tensor, rtol: float, atol: float) -> Tensor:
    sizes = torch.nn.functional.pad(scores.nan_to_num(0.0, 0.0, 0.0).abs(), (0, 1))  # n may be 0
    return atol + rtol * sizes.amax(-1, keepdim=True)
