"""BSND, BNSD and TND tensors, and the canonical view [outer, inner, heads, ...] of each."""

from typing import Annotated, TypeVar

from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import one_of

LAYOUTS = ("BSND", "BNSD", "TND")
_AXES = {"BSND": "[B, S, N, D]", "BNSD": "[B, N, S, D]", "TND": "[T, N, D]"}
OptionalTensor = TypeVar("OptionalTensor", Tensor, Tensor | None)
Layout = Annotated[str, one_of(LAYOUTS)]


def to_canonical(tensor: OptionalTensor, layout: str) -> OptionalTensor:
    """View a tensor in `layout`, with or without its D axis, as [outer, inner, heads, ...]."""
    if tensor is None or layout == "BSND":
        return tensor
    return tensor.transpose(1, 2) if layout == "BNSD" else tensor.unsqueeze(0)


def from_canonical(tensor: Tensor, layout: str) -> Tensor:
    return tensor[0] if layout == "TND" else to_canonical(tensor, layout)


def one_head_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """Return a shape in `layout` with N = 1 and no D.

    With one head, all layouts order a contiguous tensor's rows alike: results need no conversion.
    """
    if layout == "BSND":
        return shape[0], shape[1], 1
    return (shape[0], 1, shape[2]) if layout == "BNSD" else (shape[0], 1)


def check_layout(name: str, tensor: Tensor, layout: str) -> None:
    checks.check_rank(name, tensor, len(layout), _AXES[layout])


def check_indices(
    indices: Tensor, bad: Tensor, layout: str, expected: str, name: str = "indices"
) -> None:
    """Refuse the first bad position, by its index in the caller's layout."""
    as_given = (from_canonical(each, layout) for each in (indices, bad))
    checks.check_entries(name, next(as_given), next(as_given), f"-1 or {expected}")
