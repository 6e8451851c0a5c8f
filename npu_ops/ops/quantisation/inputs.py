"""What the quantisation ops share: their checks, their outputs and their canonical form."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops.ops.quantisation.calls import Block

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OUT_SCHEMA = "Tensor(a!) codes, Tensor(b!) scales"
_LARGEST_BLOCK = (1 << 62) - 1

Pair = tuple[Tensor, Tensor]


def as_block_size(name: str, value: object) -> int:
    size = checks.as_integer(name, value)
    checks.check_size(name, size, 1, _LARGEST_BLOCK, "elements")
    return size


def as_pair(out: object) -> Pair:
    if not isinstance(out, tuple | list) or len(out) != 2:
        checks.refuse("out", "a pair of tensors (codes, scales)", checks.shown(out))
    return checks.as_tensor("out[0]", out[0]), checks.as_tensor("out[1]", out[1])


def matrices(tensor: Tensor) -> Tensor:
    """As [A, B, M, N]. It is a view, unless the rank is above 4 and the strides forbid one."""
    return tensor.flatten(0, -4) if tensor.ndim > 4 else tensor[(None,) * (4 - tensor.ndim)]


def block_in(x: Tensor, rows: int, columns: int) -> Block:
    """A block larger than the matrix acts as one that just covers it."""
    return Block(
        torch.sym_max(1, torch.sym_min(rows, x.shape[-2])),
        torch.sym_max(1, torch.sym_min(columns, x.shape[-1])),
    )


def scale_shape(x: Tensor, rows: int, columns: int) -> tuple[int, ...]:
    *leading, m, n = x.shape
    return *leading, (m + rows - 1) // rows, (n + columns - 1) // columns


def outputs(
    x: Tensor,
    out: tuple[Tensor | None, Tensor | None],
    dtype: torch.dtype,
    shape_of_scales: tuple[int, ...],
    *,
    rows_adjacent: bool = False,
    also_read: Tensor | None = None,
) -> Pair:
    """Return the codes and scales for a kernel to fill; see `library.output`."""
    codes = library.output(
        "out[0]", out[0], tuple(x.shape), dtype, x, (x, also_read), any_strides=True
    )
    if out[1] is None and rows_adjacent:
        *leading, rows, blocks = shape_of_scales
        strides = (*(rows * blocks for _ in leading), 1, rows)
        return codes, x.new_empty_strided(shape_of_scales, strides, dtype=torch.float32)
    others = x, also_read, out[0]
    return codes, library.output(
        "out[1]", out[1], shape_of_scales, torch.float32, x, others, any_strides=True
    )
