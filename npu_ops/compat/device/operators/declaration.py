"""How an emulated vendor operator is declared, and the table of all of them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from npu_ops._core.constraints import listed
from npu_ops.compat.torch_npu import _chip
from npu_ops.errors import ParametersInvalid

F = TypeVar("F", bound=Callable[..., Any])
EVERY_CHIP = ("A2", "A3", "A5")
A2_A3 = ("A2", "A3")


class Operator(NamedTuple):
    """A vendor operator on CPU tensors. Calling it checks the chip, then runs `function`."""

    namespace: str
    name: str  # with its overload, if it has one: "name.out"
    schema: str  # the vendor's, without the namespace
    function: Callable[..., Any]
    fake: Callable[..., Any] | None  # gives the results' shapes and dtypes, for fake tensors
    chips: tuple[str, ...]
    modes: str  # what is emulated
    missing: str  # the vendor's modes that raise NotImplementedError
    source: str  # how its meaning was established

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        chip = _chip.current
        if chip is not None and chip.name not in self.chips:
            raise ParametersInvalid(f"chip: expected {listed(self.chips)}, got {chip.name}")
        return self.function(*args, **kwargs)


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

    A function that reads no value on the host serves as its own `fake`. Otherwise pass one, or
    False if the operator has none.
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
