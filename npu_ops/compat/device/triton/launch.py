"""Runs a Triton kernel that is given npu tensors in the interpreter, as one launch on the card."""

import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy
import triton.language as tl
from torch import Tensor
from triton import _utils
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, TensorWrapper

from npu_ops.compat.device import host_kernels
from npu_ops.compat.device.triton import numbers, plans

_KERNELS = (JITFunction, interpreter.InterpretedFunction)
_builder, _semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
_lock = threading.Lock()  # the interpreter's state is global


def attach() -> None:
    for kind in _KERNELS:
        kind.run = functools.partialmethod(_run, kind.run)


def _run(
    kernel: Any, otherwise: Callable[..., Any], /, *args: Any, grid: Any, warmup: bool, **given: Any
) -> Any:
    if not any(tensor.device.type == "npu" for tensor in _tensors_in((*args, *given.values()))):
        return otherwise(kernel, *args, grid=grid, warmup=warmup, **given)
    signature = inspect.signature(kernel.fn)
    # The other keywords, such as num_warps and multibuffer, tune the compiler.
    bound = signature.bind(*args, **{k: v for k, v in given.items() if k in signature.parameters})
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        if other := {x.device.type for x in _tensors_in(value)} - {"npu"}:
            raise ValueError(
                f"{kernel.__name__}: {name}: expected an npu tensor, got {other.pop()}"
            )
    if warmup:
        return None

    sizes = [int(size) for size in (grid(bound.arguments) if callable(grid) else grid)]
    constants = [k for k, v in signature.parameters.items() if "constexpr" in str(v.annotation)]
    arguments = {k: v if k in constants else _converted(v) for k, v in bound.arguments.items()}
    for hook in kernel.pre_run_hooks:
        hook(*args, **given)
    interpret = functools.partial(_interpret, kernel.fn, (*sizes, 1, 1)[:3], arguments)
    variables = tuple(value for name, value in bound.arguments.items() if name not in constants)
    host_kernels.launch(interpret, [], list(_tensors_in(variables)))  # any may be written
    return None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, Tensor | TensorWrapper):
        yield value if isinstance(value, Tensor) else value.base


@dataclasses.dataclass
class _Pointer:
    """Its address is known only at the launch: a capture rehearses on copies."""

    type: Any


def _converted(value: Any) -> Any:
    if isinstance(value, tuple):
        return _like(value, [_converted(item) for item in value])
    if isinstance(value, float):
        return tl.tensor(_builder.get_fp32(value), tl.float32)
    converted = interpreter._implicit_cvt(value)
    return _Pointer(converted.type) if isinstance(value, Tensor | TensorWrapper) else converted


def _placed(value: Any, memory: Iterator[Tensor]) -> Any:
    if isinstance(value, tuple):
        return _like(value, [_placed(item, memory) for item in value])
    if not isinstance(value, _Pointer):
        return value
    address = numpy.array([next(memory).data_ptr()], numpy.uint64)
    return tl.tensor(interpreter.TensorHandle(address, value.type), value.type)


def _like(original: Any, items: list[Any]) -> Any:
    return original._make(items) if hasattr(original, "_make") else tuple(items)


def _interpret(
    function: Callable[..., None],
    grid: tuple[int, ...],
    arguments: dict[str, Any],
    inputs: list[Tensor],
    outputs: list[Tensor],
) -> None:
    memory = iter(outputs)
    placed = {name: _placed(value, memory) for name, value in arguments.items()}
    with _lock, _language(), numpy.errstate(all="ignore"):
        _builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            _builder.set_grid_idx(*program)
            _rewritten(function)(**placed)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _call(kernel: Any, /, *args: Any, **options: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **options)


def _arange(start: int, end: int, *, ret_ty: Any = None) -> Any:
    if not (isinstance(start, int) and isinstance(end, int) and start < end):
        raise ValueError(f"arange: expected two rising constants, got {start} and {end}")
    block = tl.block_type(tl.int32, [end - start])
    return tl.tensor(_semantic.builder.create_make_range(block, start, end), block)


@contextmanager
def _language() -> Iterator[None]:
    """Until it ends, Triton's functions compute. Afterwards they compile for a GPU again."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        for owner, name, value in (*numbers.replacements(), *plans.replacements()):
            scope.set_attr(owner, name, value)
        for kind in _KERNELS:
            scope.set_attr(kind, "__call__", _call)
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):  # such as x.sum()
                scope.set_attr(tl.tensor, name, _rewritten(member.fn))
        # On Ascend a block's size need not be a power of two.
        scope.set_attr(_utils, "is_power_of_two", lambda size: size > 0)
        scope.set_attr(_semantic, "arange", _arange)
        # This check is slow, and reports only in debug mode.
        options = dataclasses.replace(_builder.options, sanitize_overflow=False)
        scope.set_attr(_builder, "options", options)
        yield
    finally:
        scope.restore()
