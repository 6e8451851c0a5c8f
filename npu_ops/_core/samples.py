"""Each op's sample inputs, which feed `check`, the contract tests and the fuzzer."""

import dataclasses
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Sample = dict[str, Any]  # keyword arguments, with tensors on the CPU

_SMALL_SIZES = (1, 2, 3, 16, 17, 64, 130)


class Sampler:
    """Gives samples their typical sizes; or, with a seed, small random ones.

    `finite` leaves out NaN and infinity. `long_rows` adds what only a device's tiles need.
    """

    def __init__(
        self, seed: int | None = None, finite: bool = False, long_rows: bool = False
    ) -> None:
        self.finite, self.long_rows = finite, long_rows
        self._random = None if seed is None else random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed or 0)

    def pick(self, typical: T, *others: T) -> T:
        return typical if self._random is None else self._random.choice((typical, *others))

    def size(self, typical: int, multiple: int = 1, most: int = 130) -> int:
        sizes = [size for size in _SMALL_SIZES if size <= most]
        return typical if self._random is None else self._random.choice(sizes) * multiple

    def lengths(self, *typical: int, most: int) -> list[int]:
        return [x if self._random is None else self._random.randint(0, most) for x in typical]

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(dtype)


Draw = Callable[[Sampler], Iterable[Sample]]


class Samples(NamedTuple):
    function: Callable[..., Any]
    draw: Draw
    tolerance: float  # between back ends, for float32 results; 0 if their bits are the same


SAMPLES: dict[str, Samples] = {}


def samples(function: Callable[..., Any], tolerance: float = 0.0) -> Callable[[Draw], Draw]:
    """Mark a generator as the source of an op's samples."""

    def register(draw: Draw) -> Draw:
        SAMPLES[function.__name__] = Samples(function, draw, tolerance)
        return draw

    return register


def copy_to(sample: Sample, device: str) -> Sample:
    """Copy every tensor, keeping its strides and the memory that it shares with the others."""
    storages: dict[int, Tensor] = {}
    tensors: dict[int, Tensor] = {}

    def copied(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            fields = (x.name for x in dataclasses.fields(value) if x.init)
            return type(value)(**{x: copied(getattr(value, x)) for x in fields})  # type: ignore[misc]
        if hasattr(value, "_make"):
            return value._make(map(copied, value))
        if not isinstance(value, Tensor):
            return value
        storage = value.untyped_storage()
        if value.numel() == 0 or storage.data_ptr() == 0:
            return tensors.setdefault(id(value), value.to(device))
        if storage.data_ptr() not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage.data_ptr()] = whole.to(device, copy=True)
        items = storages[storage.data_ptr()].view(value.dtype)
        view = items.as_strided(value.shape, value.stride(), value.storage_offset())
        return tensors.setdefault(id(value), view)

    return {name: copied(value) for name, value in sample.items()}
