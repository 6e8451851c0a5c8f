"""triton-ascend's functions that read and write part of a block, for Triton's interpreter."""

import operator
from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from npu_ops.compat.device.modules import missing


def extract_slice(
    ful: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]
) -> Any:
    part = ful.handle.data[_window(ful, offsets, sizes, strides)]
    return tl.tensor(TensorHandle(part, ful.dtype), tl.block_type(ful.dtype, list(part.shape)))


def insert_slice(
    ful: Any, sub: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]
) -> Any:
    if sub.dtype != ful.dtype:
        raise ValueError(f"insert_slice: sub: expected {ful.dtype}, got {sub.dtype}")
    whole = ful.handle.data.copy()
    whole[_window(ful, offsets, sizes, strides)] = sub.handle.data
    return tl.tensor(TensorHandle(whole, ful.dtype), ful.type)


def get_element(src: Any, indice: Sequence[Any]) -> Any:
    ones = [1] * len(indice)
    element = src.handle.data[_window(src, indice, ones, ones)]
    return tl.tensor(TensorHandle(element.reshape(1), src.dtype), src.dtype)


def _window(block: Any, *axes: Sequence[Any]) -> tuple[slice, ...]:
    window = []
    for length, *axis in zip(block.handle.data.shape, *axes, strict=True):
        offset, size, stride = map(operator.index, axis)
        last = offset + (size - 1) * stride
        if not 0 <= offset <= last < length:
            raise IndexError(f"elements {offset} to {last} are outside a block of {length}")
        window.append(slice(offset, last + 1, stride))
    return tuple(window)


__getattr__ = missing.attribute_finder(__name__)
