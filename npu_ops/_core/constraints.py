"""The sizes and dtypes that a kernel takes, and the reason to give when it gets others."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sizes:
    """The multiples of `step` up to `most`, and some more."""

    most: int
    step: int = 1
    also: tuple[int, ...] = ()

    def __contains__(self, size: int) -> bool:
        return (0 < size <= self.most and size % self.step == 0) or size in self.also

    def __str__(self) -> str:
        run = (
            f"1 to {self.most}"
            if self.step == 1
            else f"a multiple of {self.step} up to {self.most}"
        )
        return listed([run, *self.also])


def listed(choices: Sizes | Collection[object]) -> str:
    if isinstance(choices, Sizes):
        return str(choices)
    *others, last = (str(choice).removeprefix("torch.") for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def unsupported(name: str, value: Any, choices: Sizes | Collection[object]) -> str | None:
    if value in choices:
        return None
    return f"{name}: expected {listed(choices)}, got {str(value).removeprefix('torch.')}"


def first_reason(*reasons: str | None) -> str | None:
    for reason in reasons:
        if reason is not None:
            return reason
    return None
