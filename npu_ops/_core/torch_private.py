"""Every private torch name that the package uses, so that a new release has one place to break."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F")

is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
no_autocast = torch._C._DisableAutocast
assert_in_graph = torch._assert_async
assume_in_graph: Callable[[bool], None] = torch._check
int8_matmul = torch._int_mm
destroy_library = torch.library.Library._destroy


_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_transforming = torch._C._are_functorch_transforms_active
_tracing, _profiling = torch._C._is_tracing, torch._C._autograd._profiler_enabled


def ops_are_observed() -> bool:
    """Whether anything traces or watches ops, and so must see this one in torch's dispatcher."""
    if _is_compiling() or _dispatch_modes() or _function_mode():
        return True
    return bool(_transforming() or _tracing() or _profiling())


def run_while_tracing(function: F) -> F:
    """The public mark, assume_constant_result, would import torch's compiler, and so Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def argument_names(overload: torch._ops.OpOverload) -> list[str]:
    return [each.name for each in overload._schema.arguments]


def has_forward_hooks(module: nn.Module) -> bool:
    shared = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or any(shared))


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)
