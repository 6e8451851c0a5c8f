"""Puts the stand-in or the virtual NPU where code looks for torch_npu."""

import importlib
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from npu_ops._core import checks, torch_private
from npu_ops.backends.ascend.chips import chip_for
from npu_ops.compat import torch_npu
from npu_ops.compat.device import children, native
from npu_ops.compat.torch_npu import _chip

_SCHEMA_TYPES = {torch.Tensor: "Tensor", int: "int", float: "float", str: "str", bool: "bool"}
_installed = ExitStack()


def install(
    chip: str | None = None, *, device: bool = False, cann: str | None = None, devices: int = 1
) -> AbstractContextManager[object]:
    """Make `import torch_npu`, `torch.npu` and `torch.ops.npu` work on a machine with no card.

    Where the real torch_npu works, this does nothing.

    Args:
        chip: "A2", "A3" or "A5": refuse what that chip refuses, and follow its arithmetic.
            Installing again changes the chip. With None, the stand-in accepts whatever our ops
            accept, and the virtual NPU stays the chip that it is, at first "A2".
        device: Start the virtual NPU, an `npu` device that lasts for the process and that its
            children inherit. Otherwise the stand-in serves CPU tensors.
        cann: "9.0", "9.1" or "9.2": also refuse what that version of CANN refuses. The virtual NPU
            is at first "9.1".
        devices: How many cards the virtual NPU has at least, up to 16.

    Returns:
        A context manager that undoes this call, for use in a `with` statement. On the virtual NPU,
        it restores the chip and the version.
    """
    devices = checks.as_size("devices", devices, 1, native.MOST_DEVICES)
    if checks.as_flag("device", device) or native.is_loaded:
        return _install_device(chip, cann, devices)
    if devices != 1:
        checks.refuse("devices", "1 without device=True", devices)
    if chip is None and cann is not None:
        checks.refuse("chip", "a chip, to go with cann", None)
    named = None if chip is None else chip_for(chip, cann)
    undo = ExitStack()
    if sys.modules.get("torch_npu") is not torch_npu:
        if _real_one_imports():
            return undo
        _put_in_place()
        undo.callback(uninstall)
    undo.callback(_restore_chip, _chip.current)
    _chip.current = named
    return undo


def uninstall() -> None:
    """Undo every `install` of the stand-in. The virtual NPU cannot be taken away.

    Modules that imported the stand-in keep it, as no particular chip.
    """
    if not native.is_loaded:
        _installed.close()
        _chip.current = None


def inherit(needed_by: str | None = None) -> None:
    """Start the parent's virtual NPU. In a child process, torch calls this as it is imported."""
    if native.is_loaded:
        return
    if settings := os.environ.get(children.VARIABLE):
        chip, cann, devices = settings.split()
        install(chip, device=True, cann=cann, devices=int(devices))
        if children.REPORT_VARIABLE in os.environ:
            _startup().report_at_exit(even_if_empty=False)
    elif needed_by is not None:
        raise ModuleNotFoundError(f"No module named {needed_by!r}", name=needed_by)


def report_at_exit() -> None:
    _startup().report_at_exit(even_if_empty=True)


def _startup() -> Any:
    """Only a program that uses the device pays for importing it."""
    return importlib.import_module("npu_ops.compat.device.startup")


def _install_device(chip: str | None, cann: str | None, devices: int) -> ExitStack:
    before = native.chip() if native.is_loaded else chip_for("A2", "9.1")
    named = chip_for(before.name if chip is None else chip, before.cann if cann is None else cann)
    undo, startup = ExitStack(), _startup()
    if not native.is_loaded:
        if hasattr(torch, "npu") and vars(torch)["npu"].is_available():
            return undo
        startup.prepare()
        uninstall()
        startup.start()
        before = named
    startup.configure(named, max(devices, native.device_count))
    undo.callback(lambda: startup.configure(before, native.device_count))
    return undo


def _restore_chip(chip: Any) -> None:
    if sys.modules.get("torch_npu") is torch_npu:
        _chip.current = chip


def _real_one_imports() -> bool:
    try:
        importlib.import_module("torch_npu")
    except Exception:  # without CANN, its import fails in several ways
        for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
            del sys.modules[name]
        return False
    return True


def _put_in_place() -> None:
    modules = {"torch_npu": torch_npu, "torch_npu.npu": torch_npu.npu, "torch.npu": torch_npu.npu}
    modules["torch_npu.npu.utils"] = torch_npu.npu.utils
    for name, module in modules.items():
        sys.modules[name] = module
        _installed.callback(sys.modules.pop, name, None)
    vars(torch)["npu"] = torch_npu.npu
    _installed.callback(vars(torch).pop, "npu", None)

    library = torch.library.Library("npu", "FRAGMENT")
    _installed.callback(torch_private.destroy_library, library)
    for name in torch_npu.__all__:
        if inspect.isfunction(operator := getattr(torch_npu, name)):
            library.define(_schema(operator))
            library.impl(name, operator, "CompositeImplicitAutograd")


def _schema(operator: Callable[..., Any]) -> str:
    signature, parts = inspect.signature(operator), []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        kinds = typing.get_args(each.annotation) or (each.annotation,)
        # A schema's int takes a torch dtype too.
        [kind] = (_SCHEMA_TYPES[kind] for kind in kinds if kind in _SCHEMA_TYPES)
        default = "" if each.default is each.empty else f"={each.default!r}"
        parts.append(f"{kind}{'?' * (types.NoneType in kinds)} {each.name}{default}")
    results = ", ".join("Tensor" for _ in typing.get_args(signature.return_annotation) or [0])
    if operator.__name__.endswith("_"):
        parts[0], results = parts[0].replace("Tensor", "Tensor(a!)"), "Tensor(a!)"
    return f"{operator.__name__}({', '.join(parts)}) -> ({results})"
