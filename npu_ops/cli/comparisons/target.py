"""Runs an op on a back end, and beside it on the reference."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def is_vendor(self) -> bool:
        """The vendor's kernels have their own rounding and order, and no rule for NaN."""
        return self.backend == "torch_npu"

    def run(self, op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def moved(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, Tensor) else value

        options = {name: moved(value) for name, value in options.items()}
        results = op(*map(moved, arguments), **options, backend=self.backend)
        if isinstance(results, Tensor):
            return results.cpu()
        return [each.cpu() for each in results if each is not None]


Case = Callable[[Target], None]
Cases = Callable[[], Iterator[Case]]
REFERENCE = Target("reference", "cpu")


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def check_equal(
    op: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    target: Target,
    rtol: float = 0,
) -> None:
    actual, expected = (each.run(op, *arguments, **options) for each in (target, REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)
