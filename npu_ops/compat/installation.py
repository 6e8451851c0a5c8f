"""Puts the stand-in where code looks for torch_npu, and takes it away again."""

import importlib
import inspect
import sys
import types
import typing
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from npu_ops._core import checks, torch_private
from npu_ops.backends.ascend.chips import CHIPS
from npu_ops.compat import torch_npu
from npu_ops.compat.torch_npu import _chip

_SCHEMA_TYPES = {torch.Tensor: "Tensor", int: "int", float: "float", str: "str", bool: "bool"}
_installed = ExitStack()


def install(chip: str | None = None) -> AbstractContextManager[object]:
    """Make `import torch_npu`, `torch.npu` and `torch.ops.npu` give the stand-in.

    If the real torch_npu imports, this does nothing.

    Args:
        chip: "A2", "A3" or "A5": refuse what that chip refuses, and follow its arithmetic. None
            accepts whatever our ops accept. Installing again changes the chip.

    Returns:
        A context manager that undoes this call, for use in a `with` statement.
    """
    named = None if chip is None else CHIPS[checks.as_choice("chip", chip, CHIPS)]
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
    """Undo every `install`. Modules that imported the stand-in keep it, as no particular chip."""
    _installed.close()
    _chip.current = None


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
