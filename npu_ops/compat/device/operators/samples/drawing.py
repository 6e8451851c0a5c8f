"""How a sample is declared, and the random tensors that samples are made of."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core.samples import Sampler
from npu_ops.compat.device.operators.declaration import EVERY_CHIP

Arguments = dict[str, Any]


class Plan(NamedTuple):
    """The call that makes a sample's `metadata`. A card needs one of its own."""

    operator: str
    arguments: Arguments


class Sample(NamedTuple):
    label: str
    arguments: Arguments  # by keyword, with tensors on the CPU
    nz: tuple[str, ...] = ()  # the arguments that a card takes in the NZ format
    chips: tuple[str, ...] = EVERY_CHIP  # those that take its dtypes
    plan: Plan | None = None


class Draw(Sampler):
    def bf16(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (self.normal(*shape) * scale).bfloat16()

    def codes(self, *shape: int) -> Tensor:
        return self.integers(-127, 128, *shape).to(torch.int8)

    def integers(self, least: int, end: int, *shape: int) -> Tensor:
        return torch.randint(least, end, shape, generator=self.generator, dtype=torch.int32)

    def scales(self, *shape: int, near: float = 1.0) -> Tensor:
        return (torch.rand(shape, generator=self.generator) + 0.5) * near

    def distinct(self, end: int, *shape: int) -> Tensor:
        """int32 below `end`, with no repeat along the last axis."""
        return self.normal(*shape[:-1], end).argsort(-1)[..., : shape[-1]].int().contiguous()

    def angles(self, *shape: int) -> tuple[Tensor, Tensor]:
        """The cosines and sines of 64 rotary channels."""
        angles = self.normal(*shape, 32).tile(2) * 3
        return angles.cos().bfloat16(), angles.sin().bfloat16()


def int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def as_bits(scale: Tensor) -> Tensor:
    """The int64 form of a scale, of which a chip reads the top 19 bits."""
    return scale.view(torch.int32).long() & 0xFFFFE000


Drawer = Callable[[Draw, str], Iterable[Sample]]  # it is also given the operator's name
_DRAWERS: dict[str, Drawer] = {}


def samples(*names: str) -> Callable[[Drawer], Drawer]:
    def declare(drawer: Drawer) -> Drawer:
        _DRAWERS.update(dict.fromkeys(names, drawer))
        return drawer

    return declare


def samples_of(name: str, chip: str | None = None) -> list[Sample]:
    """The same samples at every call. An operator that needs several cards has none."""
    drawn = _DRAWERS[name](Draw(), name) if name in _DRAWERS else ()
    return [each for each in drawn if chip is None or chip in each.chips]
