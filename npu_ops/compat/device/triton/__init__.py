"""Triton on the virtual NPU, through Triton's interpreter. Nothing here loads until Triton does."""

import importlib
import warnings

from npu_ops.compat.device import imports

# We replace parts of the interpreter, which has no stable interface.
_RELEASE = "3.9."


def register() -> None:
    imports.after("triton", _attach)


def _attach() -> None:
    version = getattr(importlib.import_module("triton"), "__version__", "of no version")
    if not version.startswith(_RELEASE):
        message = f"the virtual NPU runs the kernels of Triton 3.9, not of Triton {version}"
        warnings.warn(message, stacklevel=2)
        return
    for part in ("driver", "launch"):
        importlib.import_module(f"{__name__}.{part}").attach()
