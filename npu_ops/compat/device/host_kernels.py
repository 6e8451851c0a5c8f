"""Runs a kernel that has an interpreter of its own, such as PyPTO's, as one launch on the card."""

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from npu_ops.compat.device import capture, native

Kernel = Callable[[list[Tensor], list[Tensor]], None]
_kernels: dict[int, Kernel] = {}
_numbers = itertools.count()


def register() -> None:
    library = native.library("npu_ops_device")
    library.define("interpreted_kernel(int kernel, Tensor[] inputs, Tensor(a!)[] outputs) -> ()")
    library.impl("interpreted_kernel", lambda number, *sides: _kernels[number](*sides), "CPU")


def launch(kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Call `kernel(inputs, outputs)` with CPU tensors on the same memory."""
    number = next(_numbers)
    _kernels[number] = kernel
    try:
        native.controls.interpreted_kernel(number, inputs, outputs)
    finally:
        if capture.current() is None:  # a graph will call it again
            del _kernels[number]
