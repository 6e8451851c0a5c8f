"""Arithmetic in bfloat16 and fp8 for Triton's interpreter.

NumPy has neither, so the interpreter holds them as unsigned integers. It would add and compare
those integers, and it truncates where a card rounds.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_fma", "create_dot")


def replacements() -> Iterator[tuple[object, str, object]]:
    builder = interpreter.interpreter_builder
    for name in _ARITHMETIC:
        yield builder, name, functools.partial(_in_float32, name, getattr(builder, name))
    yield builder, "cast_impl", functools.partial(_cast, builder.cast_impl)
    yield builder, "create_fp_to_fp", functools.partial(_cast, builder.create_fp_to_fp)
    yield builder, "get_bf16", lambda value: _narrowed(builder.get_fp32(value), tl.bfloat16)
    for kind in (interpreter.ReduceOps, interpreter.ScanOps):
        yield kind, "apply_impl", functools.partialmethod(_combine, kind.apply_impl)


def _is_narrow(value: object) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar.name in _NARROW


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    dtype, _ = _NARROW[value.dtype.scalar.name]
    if dtype is torch.bfloat16:  # much quicker than a call to torch
        bits = value.data.astype(numpy.uint32) << 16
        return interpreter.TensorHandle(bits.view(numpy.float32), tl.float32)
    numbers = torch.from_numpy(numpy.array(value.data)).view(dtype).float()
    return interpreter.TensorHandle(numbers.numpy(), tl.float32)


def _narrowed(value: Any, to: Any) -> Any:
    dtype, bits = _NARROW[to.name]
    numbers = torch.from_numpy(numpy.array(value.data, numpy.float32)).to(dtype)
    return interpreter.TensorHandle(numbers.view(bits).numpy(), to)


def _in_float32(name: str, method: Callable[..., Any], *operands: Any) -> Any:
    result = method(*map(_widened, operands))
    if result.data.dtype == bool:  # the interpreter would give a comparison its operands' type
        return interpreter.TensorHandle(result.data, tl.int1)
    like = operands[0] if name in ("binary_op", "unary_op") else operands[2]
    return _narrowed(result, like.dtype.scalar) if _is_narrow(like) else result


def _cast(method: Callable[..., Any], source: Any, to: Any, *rounding: Any) -> Any:
    truncates = any(mode is not None and mode.name == "RTZ" for mode in rounding)
    if truncates or not (_is_narrow(source) or to.scalar.name in _NARROW):
        return method(source, to, *rounding)
    if to.scalar.name in _NARROW:
        return _narrowed(_widened(source), to.scalar)
    builder = interpreter.interpreter_builder
    return type(builder).cast_impl(builder, _widened(source), to)


def _combine(operation: Any, method: Callable[..., Any], blocks: tuple[Any, ...]) -> Any:
    """A reduction or a scan."""
    if not any(_is_narrow(block.handle) for block in blocks):
        return method(operation, blocks)
    wide = tuple(x.to(tl.float32) if _is_narrow(x.handle) else x for x in blocks)
    results = method(operation, wide)
    results = results if isinstance(results, list | tuple) else [results]
    return [result.to(block.dtype) for result, block in zip(results, blocks, strict=True)]
