"""Runs an entry point of kernels/entries.py: on a card, or else in the interpreter."""

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from npu_ops.backends.interface import KernelMissing
from npu_ops.backends.pypto import runtime, simulator
from npu_ops.backends.pypto.runtime import Launch
from npu_ops.errors import BackendUnavailable

_EVERY_VARIANT = object()
_failures: dict[object, str] = {}
_launched: set[object] = set()


def run(launch: Launch) -> None:
    """Fill the outputs. Raise BackendUnavailable if the kernel cannot be imported or compiled."""
    if launch.outputs[0].is_cpu:
        simulator.interpret(launch)
    elif runtime.is_virtual():
        kernel = functools.partial(_interpret, launch.entry, launch.option)
        sys.modules["torch_npu"].launch_on_host(kernel, launch.inputs, launch.outputs)
    else:
        _run_on_a_card(launch)


@contextmanager
def falling_back(variant: object, device: torch.device) -> Iterator[None]:
    """If the kernel cannot be built, pass on this call and all others of its `variant`."""
    try:
        yield
    except BackendUnavailable as error:
        if device.type == "cpu":  # it was forced, and its caller may yet mend the cause
            raise
        _failures[variant] = str(error)
        raise KernelMissing from error


def unsupported(variant: object, device: torch.device) -> str | None:
    failure = (
        None if device.type == "cpu" else _failures.get(_EVERY_VARIANT, _failures.get(variant))
    )
    return runtime.unsupported_device(device) or failure


def _interpret(entry: str, option: object, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    simulator.interpret(Launch(entry, tuple(inputs), tuple(outputs), option))


def _run_on_a_card(launch: Launch) -> None:
    try:
        entry = getattr(importlib.import_module(simulator.ENTRIES), launch.entry)
    except Exception as error:  # its libraries can fail to load in several ways
        _failures[_EVERY_VARIANT] = f"pypto does not import: {_summary(error)}"
        raise BackendUnavailable(_failures[_EVERY_VARIANT]) from error
    device, form = launch.outputs[0].device, launch.form
    try:
        with torch.get_device_module(device).device(device):  # PyPTO uses the current one
            entry(*launch.inputs, *launch.outputs, launch.option)
    except Exception as error:
        # A form's first launch compiles it, and the compiler's errors have no type of their own.
        if form in _launched or "out of memory" in str(error):
            raise
        raise BackendUnavailable(f"PyPTO refused {launch.entry}: {_summary(error)}") from error
    _launched.add(form)


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
