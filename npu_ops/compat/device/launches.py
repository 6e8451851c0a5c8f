"""Checks a launch against the card's rules. The C++ calls this for each new kind of call."""

import functools
from typing import Any

import torch

from npu_ops.compat.device import native, placement, rules, torch_private, watchers


def register() -> None:
    library = native.library("npu_ops_device")
    library.define("on_launch(str name, str overload, Any[] values, bool is_accepted) -> bool")
    library.define("on_synchronisation(str op) -> ()")
    library.impl("on_launch", _on_launch, "CPU")
    library.impl("on_synchronisation", watchers.synchronised, "CPU")


def _on_launch(name: str, overload: str, values: list[Any], is_accepted: bool) -> bool:
    """Return whether every call of this kind is accepted."""
    op, schema = f"{name}.{overload}".rstrip("."), torch_private.schema_of(name, overload)
    has_rules = name.startswith(("aten::", "c10d::"))
    with torch_private.no_torch_function():
        pairs = zip(schema.arguments, values, strict=True)
        arguments = {each.name: _as_declared(str(each.real_type), value) for each, value in pairs}
        if not is_accepted:
            reason, chip = placement.refusal(schema, arguments), native.chip()
            if reason is None and has_rules:
                reason = rules.refusal(op, arguments, chip.name, str(chip.cann))
            if reason is not None:
                raise RuntimeError(reason)
        if watchers.active:
            if has_rules and (reason := rules.synchronisation(op, arguments)):
                watchers.synchronised(op, reason)
            watchers.launched(op, arguments)
    return not rules.reads_shapes(op)


def _as_declared(kind: str, value: Any) -> Any:
    """A dtype comes as its number, and a tensor that torch made of a number as that number."""
    if "ScalarType" in kind:
        return _dtypes().get(value)
    if "Tensor" in kind and isinstance(value, int | float | complex):
        number: Any = type(value)
        return torch.empty((), dtype=number, device="cpu")  # no rule reads a value
    return value


@functools.cache
def _dtypes() -> dict[int, torch.dtype]:
    dtypes = (each for each in vars(torch).values() if isinstance(each, torch.dtype))
    return {native.controls.number_of(dtype): dtype for dtype in dtypes}
