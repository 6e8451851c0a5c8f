"""Finds and calls DeepSeek-V4's operators, which other projects define and torch_npu does not.

We import neither project: vllm-ascend's import changes the process, and starts vLLM's.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_ops.backends.ascend import v4
from npu_ops.backends.torch_npu import vendor

Limits = Callable[[str], str | None]  # why a namespace's operator cannot take a call
_LOADED_BY = {
    v4.VLLM: "vllm_ascend.utils.enable_custom_op()",
    v4.RECIPES: "importing cann-recipes-infer's custom_ops",
}


def _reasons(operator: str, limits: Limits) -> dict[str, str | None]:
    """For each namespace that defines the operator for this chip."""
    return {
        namespace: limits(namespace) or vendor.missing_reason(_name(namespace, operator))
        for namespace in _namespaces(operator)
        if vendor.defines(_name(namespace, operator))
    }


def _namespaces(operator: str) -> list[str]:
    return [each for each in _LOADED_BY if vendor.chip().name in v4.CHIPS[each, operator]]


def _name(namespace: str, operator: str) -> str:
    return f"{namespace}::{v4.name_in(namespace, operator)}"


def unsupported_reason(operator: str, limits: Limits) -> str | None:
    """A limit comes before a missing operator, since installing that would not help."""
    if reasons := _reasons(operator, limits):
        return None if None in reasons.values() else next(iter(reasons.values()))
    able = [each for each in _namespaces(operator) if limits(each) is None]
    if not able:
        return limits(v4.VLLM)
    return f"{operator} is not loaded; it comes with {' or '.join(_LOADED_BY[x] for x in able)}"


def namespace_for(operator: str, limits: Limits) -> str:
    return next(each for each, reason in _reasons(operator, limits).items() if reason is None)


def call(namespace: str, operator: str, /, **arguments: Any) -> Any:
    return vendor.call(_name(namespace, operator), **arguments)


def plan(namespace: str, operator: str, /, **arguments: Any) -> Tensor:
    """Return the `metadata` that the operator takes, from its twin."""
    metadata: Tensor = vendor.call(_name(namespace, operator), twin="_metadata", **arguments)
    return metadata
