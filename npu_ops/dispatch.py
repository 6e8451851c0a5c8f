"""Picks the back end for a call, and can say why. Knows no op."""

import warnings
from collections.abc import Mapping

import torch

from npu_ops._core import checks, settings
from npu_ops.backends import BACKENDS
from npu_ops.backends.interface import Backend, Call, KernelMissing
from npu_ops.errors import BackendUnavailable

NAMES = tuple(BACKENDS)
_REFERENCE = BACKENDS["reference"]
Options = Mapping[str, object]  # those that a call sets, with their values
_NO_OPTIONS: Options = {}
_warned: set[str] = set()


def as_backend_name(backend: object) -> str | None:
    return None if backend is None else checks.as_choice("backend", backend, NAMES)


def unusable_reason(name: str) -> str | None:
    """Return why a back end cannot run at all in this process, or None."""
    return BACKENDS[name].unusable()


def unsupported_reason(
    name: str, op: str, device_type: str, call: Call | None, options: Options
) -> str | None:
    """Return why a back end cannot serve `op` on a device (and this call of it), or None."""
    if reason := unusable_reason(name):
        return reason
    backend = BACKENDS[name]
    kernel = backend.kernels.get(op)
    if kernel is None:
        return f"it has no {op} kernel"
    simulated = device_type == "cpu" and backend.simulator() is not None
    if backend.device_type not in (None, device_type) and not simulated:
        return f"it takes {backend.device_type} tensors, not {device_type}"
    for option, value in options.items():
        if option not in kernel.supports:
            setting = f"{option}={value}" if isinstance(value, str) else option
            if setting not in kernel.supports and not getattr(call, "has_no_work", False):
                return f"it does not implement {setting}"
    return (
        None
        if call is None or kernel.unsupported_reason is None
        else kernel.unsupported_reason(call)
    )


def choose(
    op: str,
    device_type: str,
    forced: str | None,
    call: Call | None = None,
    options: Options = _NO_OPTIONS,
) -> tuple[Backend, list[str]]:
    """Return the back end to use, and why each faster one for that device was passed over."""
    forced = as_backend_name(forced) or settings.choice("NPU_OPS_BACKEND", NAMES)
    if forced is not None:
        if reason := unsupported_reason(forced, op, device_type, call, options):
            raise BackendUnavailable(f"the {forced} back end cannot run {op}: {reason}")
        return BACKENDS[forced], []

    passed_over: list[str] = []
    fallbacks: list[Backend] = []
    for backend in BACKENDS.values():
        if backend.device_type == device_type and backend.may_have_kernel(op):
            reason = unsupported_reason(backend.name, op, device_type, call, options)
            if reason := reason or backend.only_if_forced():
                passed_over.append(f"{backend.name}: {reason}")
            elif (is_fallback := backend.kernels[op].is_fallback) and is_fallback(call):
                fallbacks.append(backend)
            else:
                return backend, passed_over
    if fallbacks:
        return fallbacks[0], passed_over
    if reason := unsupported_reason("reference", op, device_type, call, options):
        raise BackendUnavailable(f"no back end can run {op}; for the reference, {reason}")
    return _REFERENCE, passed_over


def checks_values_on(device_type: str) -> bool:
    return device_type == "cpu" or settings.flag("NPU_OPS_CHECK")


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def run(op: str, call: Call, forced: str | None, options: Options) -> tuple[Backend, object]:
    """Fill the call's outputs. Return the back end, and what its kernel returned."""
    device_type = call.device.type
    backend, passed_over = choose(op, device_type, forced, call, options)
    if not backend.checks_values and checks_values_on(device_type):
        call.check_values()
    if passed_over and backend is _REFERENCE:
        _warn_once(f"npu_ops.{op} runs on the slow reference ({'; '.join(passed_over)})")
    try:
        return backend, backend.run(op, call)
    except KernelMissing:
        other, reasons = choose(op, device_type, forced, call, options)
        for reason in reasons if other is not _REFERENCE else ():  # which has its own warning
            if reason.startswith(f"{backend.name}: "):
                _warn_once(f"npu_ops.{op} falls back to {other.name} ({reason})")
        return run(op, call, forced, options)


def describe_backend(op: str, device: torch.device | str = "cpu") -> str:
    """Say, for people to read, which back end runs the op named `op` on `device`, and why."""
    op = checks.as_choice("op", op, _REFERENCE.kernels)
    try:
        # torch knows the name "npu" only once torch_npu is imported.
        device_type = "npu" if str(device).partition(":")[0] == "npu" else torch.device(device).type
    except (RuntimeError, TypeError):
        checks.refuse("device", "a torch device", repr(device))
    backend, passed_over = choose(op, device_type, None)
    return "; not ".join([f"{backend.name} ({backend.detail()})", *passed_over])
