"""Loads the compiled kernels, picks their instruction set and calls them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks, settings
from npu_ops.backends.interface import Call
from npu_ops.batch import Batch
from npu_ops.errors import BackendUnavailable

ISA_VARIABLE = "NPU_OPS_CPU_ISA"
_ISA_NAMES = ("amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dotprod", "scalar")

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


def batch_arguments(batch: Batch, prefix: str = "") -> dict[str, Any]:
    arguments = {
        "requests": batch.requests,
        "query_lens": batch.queries.lens,
        "packed_queries": batch.queries.packed,
        "key_lens": batch.keys.lens,
        "block_table": batch.keys.table,
        "packed_keys": batch.keys.packed,
        "causal": batch.causal,
        "key_ranges": batch.key_ranges,
        "ratio": batch.keys.ratio,
        "window_size": -1 if batch.window is None else batch.window,
    }
    return {prefix + name: value for name, value in arguments.items()} if prefix else arguments


def rows_arguments(name: str, rows: tuple[Tensor | None, ...]) -> dict[str, Any]:
    """Return the three parts of stored rows."""
    return dict(zip((f"{name}_values", f"{name}_scales", f"{name}_rope"), rows, strict=True))


def fields(call: Any, names: str) -> dict[str, Any]:
    """Return the named fields of a call, for a kernel that knows them by the same names."""
    return {name: getattr(call, name) for name in names.split()}


def launch(kernel: str, call: Call, /, **arguments: object) -> object:
    """Run a kernel of csrc/ops/*/bindings.cpp, which refuses a missing or unknown argument."""
    prepared = native.Launch(kernel, arguments, isa_name())
    try:
        # OpenMP's own thread count is per Python thread, so torch's is passed along each time.
        prepared.run(prepared.addresses, torch.get_num_threads())
        return prepared
    except native.OutOfRange as error:
        found = str(error)
    # The kernel only detects a bad value; the slower shared check names it.
    call.check_values()
    checks.refuse("lengths and tables", "values that do not change during the call", found)
