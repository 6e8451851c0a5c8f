"""Loads the compiled kernels, picks their instruction set and calls them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks, settings
from npu_ops.backends.interface import Call
from npu_ops.errors import BackendUnavailable

ISA_VARIABLE = "NPU_OPS_CPU_ISA"
_ISA_NAMES = ("avx512_bf16", "avx512_vnni", "avx2", "neon_dotprod", "scalar")

try:
    import npu_ops._C as native
except ImportError as error:
    _load_failure: str | None = f"its compiled extension did not load: {error}"
    _built: list[tuple[str, bool]] = []
else:
    _load_failure = None
    _built = native.instruction_sets()

USABLE_ISAS = tuple(name for name, usable in _built if usable)  # fastest first

__all__ = ["native"]


def unusable() -> str | None:
    return _load_failure


def isa_name() -> str:
    if (name := settings.choice(ISA_VARIABLE, _ISA_NAMES)) is None:
        return USABLE_ISAS[0]
    if name not in USABLE_ISAS:
        offered = ", ".join(USABLE_ISAS)
        raise BackendUnavailable(f"{ISA_VARIABLE} asks for {name}; this CPU has {offered}")
    return name


@contextmanager
def forced_isa(name: str) -> Iterator[None]:
    """Force an instruction set for the whole process, for a while."""
    before = os.environ.get(ISA_VARIABLE)
    os.environ[ISA_VARIABLE] = name
    try:
        yield
    finally:
        if before is None:
            del os.environ[ISA_VARIABLE]
        else:
            os.environ[ISA_VARIABLE] = before


class Launched(NamedTuple):
    launch: "native.Launch"
    addresses: list[int]


def launch(
    kernel: str, call: Call, tensors: tuple[Tensor | None, ...], options: tuple[float, ...]
) -> Launched:
    """Run one of the kernels that csrc/python/entries.cpp names."""
    prepared = native.Launch(kernel, tensors, options, isa_name())
    addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
    try:
        # OpenMP's own thread count is per Python thread, so torch's is passed along each time.
        prepared.run(addresses, torch.get_num_threads())
        return Launched(prepared, addresses)
    except native.OutOfRange as error:
        found = str(error)
    # The kernel only detects a bad value; the slower shared check names it.
    call.check_values()
    checks.refuse("lengths and tables", "values that do not change during the call", found)
