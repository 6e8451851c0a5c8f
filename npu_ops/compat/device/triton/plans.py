"""Spares the interpreter most of its type checking, which takes nine tenths of its time.

What one of Triton's functions asks of the builder depends only on its arguments' types and
constants. So the first call of each kind is recorded, and later ones repeat those requests.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift gt ge lt le eq ne"
_METHODS = [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")]
_PURE = {tl: ["arange", "where"], tl.tensor: ["to", "__getitem__", *_METHODS]}
_MOST_PLANS = 4096  # a loop's counter is a constant too, so it makes a new kind each time

_builder, _semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
_plans: dict[Hashable, "_Plan"] = {}
_numpy_dtypes: dict[str, Any] = {}


def replacements() -> Iterator[tuple[object, str, object]]:
    yield interpreter, "_get_np_dtype", functools.partial(_numpy_dtype, interpreter._get_np_dtype)
    for owner, names in _PURE.items():
        for name in filter(vars(owner).__contains__, names):
            yield owner, name, _planned(name, getattr(owner, name), is_pure=True)
    for name in ("load", "store"):
        yield tl, name, _planned(name, getattr(tl, name), is_pure=False)


def _numpy_dtype(find: Callable[[Any], Any], dtype: Any) -> Any:
    if (name := dtype.scalar.name) not in _numpy_dtypes:
        _numpy_dtypes[name] = find(dtype)
    return _numpy_dtypes[name]


class _Plan:
    """Stands in for the builder once, and notes each request that depends on the inputs."""

    def __init__(self, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> None:
        self._values: list[Any] = []
        self._steps: list[tuple[str, list[Any]]] = []
        args = [self._own(each) for each in args]
        options = {name: self._own(each) for name, each in options.items()}
        _semantic.builder = self
        try:
            self.result = function(*args, **options)
        finally:
            _semantic.builder = _builder
        self._answer = self._noted(self.result.handle)
        self._values.clear()
        self.inputs: list[Any] = []

    def _own(self, argument: Any) -> Any:
        """A copy, since the two sides of `x + x` may differ in the next call."""
        if not isinstance(argument, tl.tensor):
            return argument
        self._values.append(copy.copy(argument.handle))
        return _like(argument, self._values[-1])

    def _noted(self, value: Any) -> Any:
        """Its place if it depends on the inputs, and otherwise itself."""
        places = (_Place(i) for i, each in enumerate(self._values) if each is value)
        return next(places, value) if isinstance(value, TensorHandle) else value

    def __getattr__(self, name: str) -> Any:
        method = getattr(_builder, name)

        def request(*args: Any) -> Any:
            result = method(*args)
            noted = [self._noted(each) for each in args]
            if _Place in map(type, noted):
                self._steps.append((name, noted))
                self._values.append(result)
            return result

        return request if callable(method) else method

    def repeat(self, inputs: list[Any]) -> None:
        values = inputs.copy()
        for name, noted in self._steps:
            args = [values[x] if type(x) is _Place else x for x in noted]
            values.append(getattr(_builder, name)(*args))
        if type(self._answer) is _Place:
            self.result = _like(self.result, values[self._answer])


class _Place(int):
    """Where a value is, among a plan's inputs and its steps' results."""


def _like(tensor: Any, handle: Any) -> Any:
    made = object.__new__(tl.tensor)
    made.__dict__ = {**vars(tensor), "handle": handle}
    return made


def _kind(value: Any) -> Any:
    if isinstance(value, tl.tensor):
        return value.type.name
    if isinstance(value, tl.constexpr):
        return _kind(value.value)
    return value if type(value) is int else (type(value), repr(value))


def _planned(name: str, function: Callable[..., Any], is_pure: bool) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if _semantic.builder is not _builder:  # one function calls another while it is recorded
            return function(*args, **options)
        given = (*args, *options.values())
        kind = name, *options, *map(_kind, given)
        inputs = [each.handle for each in given if isinstance(each, tl.tensor)]
        if (plan := _plans.get(kind)) is None:
            if len(_plans) == _MOST_PLANS:
                _plans.clear()
            plan = _plans[kind] = _Plan(function, args, options)
        elif not (is_pure and all(map(operator.is_, inputs, plan.inputs))):
            plan.repeat(inputs)
        plan.inputs = inputs
        return plan.result

    return call
