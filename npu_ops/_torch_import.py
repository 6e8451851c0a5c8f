"""Imports torch before anything else does.

`npu-ops run` needs the device slot that an installed torch_npu would take as torch is imported. So
that command, and no other program, imports torch without its device plug-ins.
"""

import importlib
import os
import sys

_SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _is_the_run_command() -> bool:
    program, *arguments = sys.argv or [""]
    if program == "-m":  # Python has not found the module yet
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program) in ("npu_ops", "npu-ops") and arguments[:1] == ["run"]


if _is_the_run_command() and os.environ.get(_SWITCH, "1") == "1":
    os.environ[_SWITCH] = "0"
    importlib.import_module("torch")
    os.environ[_SWITCH] = "1"
else:
    importlib.import_module("torch")
