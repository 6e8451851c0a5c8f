"""Input builders and comparators, for our tests and yours.

Back ends may round differently, so two nearly equal scores can swap. Compare a selection with
scores, through `assert_valid_selection`, rather than with another selection.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.layout import LAYOUTS
from npu_ops.ops.indexer.inputs import DTYPES

__all__ = ["assert_scores_close", "assert_valid_selection", "decode_inputs", "indexer_inputs"]


def indexer_inputs(
    key_lens: Sequence[int],
    query_lens: Sequence[int] | int = 1,
    *,
    heads: int = 64,
    head_dim: int = 128,
    dtype: torch.dtype = torch.int8,
    layout: str = "BSND",
    page_size: int | None = 128,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Return random keyword arguments for `lightning_indexer` and `lightning_indexer_scores`.

    Pages are shuffled, and table entries past a request's length are -1; `page_size=None` gives
    dense keys. int8 covers its whole range. int8 and fp8 come with scales, and weights have both
    signs.
    """
    layout = checks.as_choice("layout", layout, LAYOUTS)
    if isinstance(query_lens, int):
        query_lens = [query_lens] * len(key_lens)
    if len(query_lens) != len(key_lens):
        checks.refuse("query_lens", f"{len(key_lens)} lengths, like key_lens", len(query_lens))
    for name, lens in (("key_lens", key_lens), ("query_lens", query_lens)):
        if min(lens, default=0) < 0:
            checks.refuse(name, "lengths of 0 or more", list(lens))
    checks.check_dtype("dtype", dtype, DTYPES)
    if page_size is not None and page_size < 1:
        checks.refuse("page_size", "None or a positive integer", page_size)
    random = torch.Generator().manual_seed(seed)
    source: dict[str, Any] = {"generator": random, "device": "cpu"}

    def token_shape(lens: Sequence[int], heads: int) -> tuple[int, ...]:
        longest = max(lens, default=0)
        if layout == "TND":
            return sum(lens), heads
        return (len(lens), longest, heads) if layout == "BSND" else (len(lens), heads, longest)

    def values(shape: tuple[int, ...]) -> Tensor:
        if dtype == torch.int8:
            return torch.randint(-128, 128, (*shape, head_dim), dtype=dtype, **source)
        return torch.randn(*shape, head_dim, dtype=torch.float32, **source).to(dtype)

    def scales(shape: tuple[int, ...]) -> Tensor:
        near_one = torch.rand(shape, dtype=torch.float32, **source) + 0.5
        return (near_one / 64).half() if dtype == torch.int8 else near_one

    tensors = {}
    if page_size is None:
        key_shape = token_shape(key_lens, 1)
    else:
        counts = torch.tensor([-(-n // page_size) for n in key_lens], device="cpu").long()
        used = torch.arange(max(counts.tolist(), default=0), device="cpu") < counts[:, None]
        pages = torch.randperm(int(counts.sum()), dtype=torch.int32, **source)
        tensors["block_table"] = pages.new_full(used.shape, -1).masked_scatter(used, pages)
        key_shape = (len(pages), page_size, 1)

    query_shape = token_shape(query_lens, heads)
    weights = torch.randn(query_shape, dtype=torch.float32, **source)
    tensors["weights"] = weights.half() if dtype == torch.int8 else weights
    tensors["query"], tensors["key"] = values(query_shape), values(key_shape)
    if dtype.itemsize == 1:
        tensors["query_scale"], tensors["key_scale"] = scales(query_shape), scales(key_shape)
    tensors["query_lens"] = torch.tensor(query_lens, dtype=torch.int32)
    tensors["key_lens"] = torch.tensor(key_lens, dtype=torch.int32)
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"layout": layout}


def decode_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Rename paged int8 TND `indexer_inputs` as keyword arguments of `lightning_indexer_decode`."""
    if inputs["layout"] != "TND" or "block_table" not in inputs or "key_scale" not in inputs:
        checks.refuse("inputs", "paged int8 inputs in the TND layout", inputs["layout"])
    if len(inputs["query_lens"].unique()) > 1:
        checks.refuse("inputs", "equal query_lens", inputs["query_lens"].tolist())
    return {
        "idx_query": inputs["query"],
        "idx_query_scale": inputs["query_scale"],
        "idx_key_cache": inputs["key"],
        "idx_key_scale": inputs["key_scale"],
        "idx_weight": inputs["weights"],
        "act_seq_key": inputs["key_lens"],
        "block_table": inputs["block_table"],
    }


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
