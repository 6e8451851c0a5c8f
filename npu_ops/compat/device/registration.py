"""Gives the emulated vendor operators to torch's dispatcher, under the vendor's names."""

import functools
from typing import Any

import torch

from npu_ops.compat.device import native
from npu_ops.compat.device.operators import OPERATORS, Operator
from npu_ops.errors import ParametersInvalid


@functools.cache
def register(namespace: str) -> dict[str, Any]:
    """Define one namespace's operators, and return them by name."""
    native.require(f"torch.ops.{namespace}")
    library = native.library(namespace)
    operators = [each for each in OPERATORS.values() if each.namespace == namespace]
    for operator in operators:
        library.define(operator.schema)
        library.impl(operator.name, functools.partial(_run, operator), "CPU")
        if operator.fake is not None:
            library.impl(operator.name, operator.fake, "Meta")
    names = (operator.name.partition(".")[0] for operator in operators)
    return {name: getattr(getattr(torch.ops, namespace), name) for name in names}


def _run(operator: Operator, /, *arguments: Any, **options: Any) -> Any:
    """The CPU kernel, which the device calls with each npu tensor's host memory."""
    name = f"{operator.namespace}::{operator.name}"
    if not native.controls.inside_kernel():
        raise NotImplementedError(f"{name}: expected npu tensors, got cpu ones")
    try:
        return operator(*arguments, **options)
    except ParametersInvalid as error:
        raise RuntimeError(f"{name} on {native.chip().label}: {error}") from None
