"""The back ends, in the order that they are tried."""

from importlib import import_module

from npu_ops.backends.interface import Backend

_NAMES = ("cpu", "torch_npu", "pypto", "triton", "reference")
BACKENDS: dict[str, Backend] = {x: import_module(f"{__name__}.{x}").BACKEND for x in _NAMES}
