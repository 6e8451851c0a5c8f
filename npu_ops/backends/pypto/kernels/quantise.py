"""Int8 quantisation of blocks that are laid out one to a row."""

import pypto
import torch

from npu_ops.backends.pypto.kernels.language import Scalar, Tensor, each

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_TILE_VALUES = 8192
_MOST_TILE_ROWS = 64
_TILES_A_STEP = 16


def quantise_rows(x: Tensor, codes: Tensor, scales: Tensor, ceiling: float) -> None:
    """x [rows, width] -> int8 codes like it, and fp32 scales [rows, 1] of at most `ceiling`."""
    rows, width = x.shape
    tile_rows = min(max(1, _TILE_VALUES // width), _MOST_TILE_ROWS)
    step = tile_rows * (_TILES_A_STEP if width <= _TILE_VALUES else 1)
    for first in each("row", 0, rows, step):
        live = pypto.min(rows - first, step)
        pypto.set_vec_tile_shapes(tile_rows, min(width, _TILE_VALUES))
        block = pypto.view(x, [step, width], [first, 0], valid_shape=[live, width])
        block = pypto.cast(block, pypto.DT_FP32)
        scale = pypto.minimum(scale_for(finite_peak(block), live), ceiling)
        quotient = block / pypto.where(pypto.eq(scale, 0.0), 1.0, scale)
        pypto.assemble(to_int8(quotient), [first, 0], codes)
        pypto.assemble(scale, [first, 0], scales)


def finite_peak(block: Tensor) -> Tensor:
    sizes = pypto.abs(block)
    return pypto.amax(pypto.where(pypto.le(sizes, _LARGEST_FLOAT), sizes, 0.0), 1, keepdim=True)


def scale_for(peak: Tensor, live: Scalar) -> Tensor:
    """Dividing by a number, rather than by a tensor, may multiply by its reciprocal."""
    return peak / pypto.full(peak.shape, 127.0, pypto.DT_FP32, valid_shape=[live, 1])


def to_int8(quotient: Tensor) -> Tensor:
    saturated = pypto.maximum(pypto.minimum(quotient, 127.0), -127.0)
    saturated = pypto.where(pypto.eq(quotient, quotient), saturated, 0.0)
    # The chip has no direct cast from fp32 to int8; only the first of these rounds.
    whole = pypto.cast(saturated, pypto.DT_INT16, pypto.CastMode.CAST_RINT)
    return pypto.cast(pypto.cast(whole, pypto.DT_FP16), pypto.DT_INT8)
