"""How an emulated vendor operator is declared, and the table of all of them."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from npu_ops._core.constraints import listed
from npu_ops.compat.device.operators.arguments import not_emulated
from npu_ops.compat.torch_npu import _chip
from npu_ops.errors import ParametersInvalid

F = TypeVar("F", bound=Callable[..., Any])
EVERY_CHIP = ("A2", "A3", "A5")
A2_A3, A3_A5 = ("A2", "A3"), ("A3", "A5")
_REQUIRED = object()


class Operator(NamedTuple):
    """A vendor operator on CPU tensors. Calling it checks the chip, then runs `function`.

    The schema alone holds the defaults: `function` gets every argument that it names, by keyword.
    One that it does not name is a mode that is not emulated, and must be left at its default.
    """

    namespace: str
    name: str  # with its overload, if it has one: "name.out"
    schema: str  # the vendor's, without the namespace
    function: Callable[..., Any]
    traced: Callable[..., Any] | None  # stands in for `function` on fake tensors
    chips: tuple[str, ...]
    modes: str  # what is emulated
    missing: str  # what else raises NotImplementedError, besides `unemulated` arguments
    source: str  # how its meaning was established

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        chip = _chip.current
        if chip is not None and chip.name not in self.chips:
            raise ParametersInvalid(f"chip: expected {listed(self.chips)}, got {chip.name}")
        return self._run(self.function, *args, **kwargs)

    @property
    def fake(self) -> Callable[..., Any] | None:
        """A kernel for fake tensors, which gives the results' shapes and dtypes."""
        return None if self.traced is None else functools.partial(self._run, self.traced)

    @property
    def unemulated(self) -> tuple[str, ...]:
        return _unnamed(self.schema, self.function)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        defaults = _defaults(self.schema)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        for name in self.unemulated:
            if (value := given.pop(name)) is not defaults[name] and value != defaults[name]:
                not_emulated(f"{name}={value!r}" if isinstance(value, int | float | str) else name)
        return function(**{name: x for name, x in given.items() if x is not _REQUIRED})


@functools.cache
def _defaults(schema: str) -> dict[str, Any]:
    inside = schema.partition("(")[2].rpartition("->")[0].rstrip()[:-1]
    found = re.findall(r" (\w+)(?:=([^,]+))?(?:,|$)", inside)
    return {name: ast.literal_eval(text) if text else _REQUIRED for name, text in found}


@functools.cache
def _unnamed(schema: str, function: Callable[..., Any]) -> tuple[str, ...]:
    named = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in named.values()):
        return ()
    return tuple(name for name in _defaults(schema) if name not in named)


OPERATORS: dict[str, Operator] = {}


def operator(
    qualified_schema: str,
    *,
    modes: str,
    source: str,
    missing: str = "",
    chips: tuple[str, ...] = EVERY_CHIP,
    fake: Callable[..., Any] | bool = True,
) -> Callable[[F], F]:
    """Declare the operator "namespace::name(arguments) -> results".

    A function that reads values only where `is_real` serves as its own `fake`. Otherwise pass one,
    or False if the operator has none.
    """
    namespace, _, schema = " ".join(qualified_schema.split()).partition("::")
    name = schema.partition("(")[0]

    def declare(function: F) -> F:
        traced = fake if callable(fake) else function if fake else None
        OPERATORS[f"{namespace}::{name}"] = Operator(
            namespace, name, schema, function, traced, chips, modes, missing, source
        )
        return function

    return declare
