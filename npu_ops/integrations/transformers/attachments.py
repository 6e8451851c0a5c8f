"""Finds what users and libraries have attached to a module: hooks, adapters and offloading."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from npu_ops._core import checks
from npu_ops._core.torch_private import has_forward_hooks
from npu_ops.integrations.transformers import forwards

_STOCK_PACKAGES = "transformers.models.", "torch.nn.modules."


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs others' code. accelerate's moving of tensors does not count."""
    if has_forward_hooks(module):
        return True
    hook = vars(module).get("_hf_hook")
    return hook is not None and type(hook).__name__ != "AlignDevicesHook"


def is_stock(module: nn.Module) -> bool:
    """Whether it is as transformers built it, with its weights at hand."""
    return (
        type(module).__module__.startswith(_STOCK_PACKAGES)
        and not has_hooks(module)
        and not forwards.is_wrapped(module)
        and not getattr(vars(module).get("_hf_hook"), "offload", False)
    )


def check_own_forward(module: nn.Module) -> None:
    """Refuse a module unless the code at the centre of its wrappers is transformers' or ours."""
    forward = forwards.innermost(module)
    stock = forward is type(module).forward and forward.__module__.startswith(_STOCK_PACKAGES)
    if not stock and not forwards.is_replaced(module):
        got = f"one whose {type(module).__name__} another library has wrapped or replaced"
        checks.refuse("model", "one with its own attention", got)


def matrix_of(projection: nn.Module, width: int, like: Tensor) -> Tensor | None:
    """Return W, if the projection is known to be x -> x @ W.T for any x."""
    if not _is_linear(projection):
        return None
    if type(projection) is nn.Linear and is_stock(projection) and not projection.weight.is_meta:
        return projection.weight
    transposed: Tensor = projection(torch.eye(width, dtype=like.dtype, device=like.device))
    return transposed.T


def device_of(*innermost_first: Any) -> torch.device:
    """Return where a module computes, given it and then the modules around it."""
    weight: Tensor = next(innermost_first[0].parameters())
    if weight.is_meta:  # offloaded
        for module in innermost_first:
            device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
            if device is not None:
                return torch.device(device)
    return weight.device


def _is_linear(module: Any) -> bool:
    if has_hooks(module):
        return False
    if type(module).forward is nn.Linear.forward:
        # A tensor subclass, as torchao's are, may quantise the input.
        plain = type(module.weight) in (nn.Parameter, Tensor) and module.bias is None
        return plain and (not forwards.is_wrapped(module) or _only_changes_weights(module))
    if forwards.is_wrapped(module):
        return False
    if type(module) is nn.Sequential:
        return all(map(_is_linear, module))
    if type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None):
        dropouts = [x for x in module.lora_dropout.values() if type(x) is not nn.Identity]
        parts = module.base_layer, *module.lora_A.values(), *module.lora_B.values()
        return (
            not module.lora_variant
            and not any(x.training or has_hooks(x) for x in dropouts)
            and all(map(_is_linear, parts))
        )
    return False


def _only_changes_weights(module: nn.Linear) -> bool:
    """Whether its wrapper is one of compressed-tensors', and leaves activations alone."""
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is not None and (scheme.input_activations or scheme.output_activations):
        return False
    outer, inner = module.forward, forwards.innermost(module)
    by_accelerate = "_hf_hook" in vars(module) and isinstance(outer, partial)
    return (by_accelerate or _from_compressed_tensors(outer)) and (
        inner is nn.Linear.forward or _from_compressed_tensors(inner)
    )


def _from_compressed_tensors(function: object) -> bool:
    """Its wrappers copy the wrapped function's `__module__`, so that tells nothing."""
    return "compressed_tensors" in getattr(getattr(function, "__code__", None), "co_filename", "")
