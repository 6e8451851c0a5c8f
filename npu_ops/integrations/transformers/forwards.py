"""Replaces one module's `forward`, underneath the wrappers that place it on a device."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module

_OURS = "_npu_ops_forward"
# Where the forward that a wrapper calls is kept: by accelerate, and by compressed-tensors.
_ACCELERATE, _COMPRESSED_TENSORS = "_old_forward", "_original_forward_func"


class _Forward:
    """Calls `function(module, ...)`. It holds the module weakly, so that `del` frees a model."""

    def __init__(self, module: Module, slot: str) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.slot, self.replaced = slot, vars(module).get(slot)
        self.function: Callable[..., Any] = original

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(self.module(), *arguments, **options)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a bound method has, which compressed-tensors takes apart."""
        return lambda module, *arguments, **options: self(*arguments, **options)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(partial(type(self.module()).forward, None))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]))


def replace(module: Module, function: Callable[..., Any]) -> None:
    state = vars(module)
    if _OURS not in state:
        ours = state[_OURS] = _Forward(module, _innermost_slot(module))
        state[ours.slot] = ours.__func__ if ours.slot == _COMPRESSED_TENSORS else ours
    state[_OURS].function = function


def restore(module: Module) -> None:
    """If something has since wrapped our forward, it stays in place, and calls the original."""
    state = vars(module)
    if _OURS not in state:
        return
    ours: _Forward = state[_OURS]
    ours.function = original
    if isinstance(state.get(ours.slot), _Forward):
        del state[ours.slot], state[_OURS]
        if ours.replaced is not None:
            state[ours.slot] = ours.replaced


def original(module: Module, *arguments: Any, **options: Any) -> Any:
    """Call the forward that `replace` replaced."""
    ours = vars(module)[_OURS]
    if ours.replaced is None or ours.slot == _COMPRESSED_TENSORS:
        return (ours.replaced or type(module).forward)(module, *arguments, **options)
    return ours.replaced(*arguments, **options)


def by_name(module: Module, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """Name the arguments that its class's forward was given by position."""
    return inspect.signature(partial(type(module).forward, None)).bind_partial(*arguments).arguments


def is_replaced(module: Module) -> bool:
    return _OURS in vars(module)


def is_wrapped(module: Module) -> bool:
    """Whether its `forward` is other than its class's, apart from ours and accelerate's."""
    state = vars(module)
    if "forward" not in state:
        return False
    forward = state["forward"]
    if getattr(getattr(forward, "func", None), "__module__", "") == "accelerate.hooks":
        forward = state[_ACCELERATE]
    is_own = getattr(forward, "__func__", None) is type(module).forward
    return not (is_own or isinstance(forward, _Forward))


def innermost(module: Module) -> Any:
    """Return the function that does a module's work, inside any wrappers that we know."""
    forward = vars(module).get(_innermost_slot(module), type(module).forward)
    if isinstance(forward, _Forward):
        return type(module).forward
    return getattr(forward, "__func__", forward)


def _innermost_slot(module: Module) -> str:
    state = vars(module)
    return next((slot for slot in (_ACCELERATE, _COMPRESSED_TENSORS) if slot in state), "forward")
