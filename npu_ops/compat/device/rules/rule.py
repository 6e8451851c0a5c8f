"""The shape of a row in the table of rules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Arguments = Mapping[str, Any]

CHIPS = ("A2", "A3", "A5")
A2_A3, A5 = CHIPS[:2], CHIPS[2:]
VERSIONS = ("9.0", "9.1", "9.2")


class Condition(NamedTuple):
    text: str  # for the docs
    names: tuple[str, ...]  # the arguments that it reads
    find: Callable[[Arguments], str | None]  # says what it found, if the rule applies to the call
    reads_shapes: bool = False  # it reads more than the device's cache is keyed on


class Rule(NamedTuple):
    ops: str  # overloads, separated by spaces; those with no namespace are aten's
    condition: Condition
    source: str  # a repository of the vendor's, then a file in it
    chips: tuple[str, ...] = CHIPS
    cann: tuple[str, ...] = VERSIONS

    def overloads(self) -> list[str]:
        return [name if "::" in name else f"aten::{name}" for name in self.ops.split()]
