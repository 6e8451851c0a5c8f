"""What the quantisation ops share: their arguments, outputs, canonical form and samples."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Converter
from npu_ops._core.op import Out, Outputs, Sample, Sampler
from npu_ops.formats import quantised
from npu_ops.ops.quantisation.calls import Block

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
Pair = tuple[Tensor, Tensor]
PAIR_OUT = Out(("codes", "scales"))
_LARGEST_BLOCK = (1 << 62) - 1


def _as_block_size(name: str, value: object) -> int:
    size = checks.as_integer(name, value)
    checks.check_size(name, size, 1, _LARGEST_BLOCK, "elements")
    return size


def _as_pair(name: str, out: object) -> Pair:
    if not isinstance(out, tuple | list) or len(out) != 2:
        checks.refuse(name, "a pair of tensors (codes, scales)", checks.shown(out))
    return checks.as_tensor("out[0]", out[0]), checks.as_tensor("out[1]", out[1])


BlockSize = Annotated[int, Converter("int", _as_block_size)]
DstType = Annotated[torch.dtype | int, Converter("int", lambda _, x: quantised.as_number(x))]
OutPair = Annotated[Pair, Converter("", _as_pair)]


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


def allocate(
    outputs: Outputs,
    x: Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    rows_adjacent: bool = False,
) -> Pair:
    """Return the quantised values, and scales of `shape`, for a kernel to fill."""
    strides = (*(shape[-2] * shape[-1] for _ in shape[2:]), 1, shape[-2]) if rows_adjacent else None
    codes = outputs.allocate("codes", tuple(x.shape), dtype, label="out[0]", any_strides=True)
    return codes, outputs.allocate(
        "scales", shape, torch.float32, label="out[1]", any_strides=True, strides=strides
    )


DST_TYPES: list[Sample] = [
    {"dst_type": x} for x in (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
]


def quantising_samples(
    sampler: Sampler, name: str, shape: tuple[int, ...], *cases: Sample
) -> Iterator[Sample]:
    """Each case in each dtype, on an input `name` with a row of zeros and some special values."""
    x = sampler.normal(*(size if size < 4 else sampler.size(size, most=64) for size in shape))
    x[..., 1:2, :] = 0
    if not sampler.finite:
        x.view(-1)[:4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-30])[: x.numel()]
    return ({name: x.to(dtype)} | case for dtype in DTYPES for case in cases)
