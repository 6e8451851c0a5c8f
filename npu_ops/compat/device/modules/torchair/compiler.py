"""torchair as a back end for torch.compile, in the one mode that runs the traced graph op by op.

vllm-ascend uses that mode, and captures the ops in a graph of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from npu_ops.compat.device import torch_private


class _Options:
    """Setting an option that is not emulated must not pass unseen."""

    def __init__(self, **defaults: object) -> None:
        vars(self).update(defaults)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the virtual NPU does not emulate torchair's option {name}")

    def __setattr__(self, name: str, value: object) -> None:
        getattr(self, name)
        vars(self)[name] = value


class CompilerConfig(_Options):
    def __init__(self) -> None:
        aclgraph = _Options(disable_reinplace_inplaceable_ops_pass=False)  # it changes no result
        super().__init__(mode="max-autotune", debug=_Options(run_eagerly=False, aclgraph=aclgraph))


@functools.cache
def _patterns() -> Any:
    return torch_private.pattern_matcher().PatternMatcherPass()


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Sequence[Any],
    trace_fn: Callable[..., Any] | None = None,
    **options: Any,
) -> None:
    matcher = torch_private.pattern_matcher()
    trace = trace_fn or matcher.fwd_only
    matcher.register_replacement(
        search_fn, replace_fn, example_inputs, trace, _patterns(), **options
    )


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: Any = None
) -> Callable[..., Any]:
    if compiler_config is None or not compiler_config.debug.run_eagerly:
        return _refuse  # SGLang makes one as it is imported, and may never compile with it
    return torch_private.traced_to_aten(_replaced, custom_decompositions or {})


def _refuse(module: Any, example_inputs: Sequence[Any], **options: Any) -> NoReturn:
    raise NotImplementedError(
        "the virtual NPU does not emulate torchair.get_npu_backend, "
        "unless compiler_config.debug.run_eagerly is set"
    )


def _replaced(module: Any, example_inputs: Sequence[Any]) -> Any:
    _patterns().apply(module)
    module.recompile()
    return module
