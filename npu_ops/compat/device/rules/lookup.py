"""Finds the rules that apply to a call."""

from collections.abc import Mapping
from typing import Any

import torch

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WAIT = ("aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal")


def refusal(op: str, arguments: Mapping[str, Any], chip: str, cann: str) -> str | None:
    if op == "aten::copy_" and chip != "A5":
        target, source = arguments["self"], arguments["src"]
        on_card = not target.is_cpu and not source.is_cpu
        if on_card and target.dtype != source.dtype and {target.dtype, source.dtype} & {*_FP8}:
            return f"{op}: cannot cast {source.dtype} to {target.dtype} on {chip} with CANN {cann}"
    return None


def reads_shapes(op: str) -> bool:
    return False


def synchronisation(op: str, arguments: Mapping[str, Any]) -> str | None:
    if op == "aten::copy_" and arguments["self"].is_cpu != arguments["src"].is_cpu:
        return None if arguments["non_blocking"] else "a blocking copy between host and card"
    return "the host needs the result" if op in _WAIT else None


def slow_paths(
    op: str, arguments: Mapping[str, Any], chip: str, cann: str
) -> list[tuple[str, str]]:
    return []
