"""Registers ops under torch.ops.npu_ops, and hands them their outputs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops.backends.cpu.launch_cache import MISS, Replays
from npu_ops.backends.interface import Call, Made
from npu_ops.layout import is_alias

# How an op's body has its outputs filled: dispatch.run, or nothing at all in the fake kernel.
Run = Callable[[str, Call, str | None], object]
Op = Callable[..., Any]

_LIBRARY = torch.library.Library("npu_ops", "DEF")


def register(name: str, arguments: str, returns: str, body: Op, outs: int = 0) -> Op:
    """Define an op that returns new tensors or works in place. Return what calls it.

    `body(run, *outs, *arguments)` checks, allocates, calls `run` and returns the results. It is the
    fake kernel too, so the two cannot disagree. Here each of its `outs` is None.
    """
    no_outs = (None,) * outs
    return _define(f"{name}({arguments}) -> {returns}", lambda run, a: body(run, *no_outs, *a))


def register_into(name: str, outs: str, arguments: str, body: Op) -> Op:
    """Define `name`_into, which fills the caller's tensors; such an op can return nothing."""

    def fill(run: Run, given: tuple[object, ...]) -> None:
        body(run, *given)

    return _define(f"{name}_into({outs}, {arguments}) -> ()", fill)


def _define(schema: str, body: Callable[[Run, tuple[object, ...]], Any]) -> Op:
    name = _LIBRARY.define(schema)
    op = getattr(torch.ops.npu_ops, name).default
    # torch leaves out trailing arguments that equal their defaults.
    defaults = tuple(argument.default_value for argument in op._schema.arguments)
    replays = Replays(written=sum(each.alias_info is not None for each in op._schema.arguments))

    def kernel(*given: object) -> Any:
        arguments = given + defaults[len(given) :]
        results = replays.repeat(arguments)
        if results is MISS:
            launches: list[object] = []

            def run(op: str, call: Call, backend: str | None) -> object:
                launches.append(dispatch.run(op, call, backend))
                return launches[-1]

            results = body(run, arguments)
            replays.record(arguments, launches, results)
        return results

    def fake_kernel(*given: object) -> Any:
        return body(_run_nothing, given + defaults[len(given) :])

    def call(*arguments: object) -> Any:
        results = MISS if _observed() else replays.repeat(arguments)
        return op(*arguments) if results is MISS else results

    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    # The ops are for inference: results never require grad.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, fake_kernel, lib=_LIBRARY)
    return call


def _run_nothing(op: str, call: Call, backend: str | None) -> object:
    return None


def _observed() -> bool:
    """Whether anything traces or watches ops, and so must see this one in torch's dispatcher."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def check_output(
    name: str, out: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, beside: Tensor
) -> None:
    checks.check_tensor(name, out, shape, (dtype,), beside.device)
    if out is not None and not out.is_contiguous():
        check_no_repeats(name, out)


def output(
    name: str,
    out: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    beside: Tensor,
    inputs: Iterable[object],
    any_strides: bool = False,
) -> Tensor:
    """Return a tensor for a kernel to fill: `out` if it suits and is unshared, or a new one."""
    if out is not None:
        check_output(name, out, shape, dtype, beside)
        shared = any(isinstance(x, Tensor) and is_alias(out, x) for x in inputs)
        if not shared and (any_strides or out.is_contiguous()):
            return out
    return beside.new_empty(shape, dtype=dtype)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share memory. Of a strided one, only the first element counts."""
    if not is_alias(first, second) or not first.numel() or not second.numel():
        return False
    spans = [
        (x.storage_offset() * x.itemsize, x.numel() * x.itemsize if x.is_contiguous() else 1)
        for x in (first, second)
    ]
    (start, size), (other_start, other_size) = spans
    return bool(start < other_start + other_size and other_start < start + size)


def apart_from(written: Iterable[Tensor | None], *inputs: Tensor) -> list[Tensor]:
    """Return the inputs, with a copy of any that an op in place might overwrite as it reads."""
    targets = [each for each in written if each is not None]
    return [x.clone() if any(is_alias(x, each) for each in targets) else x for x in inputs]


def filled(ran: object, *outputs: Tensor) -> tuple[Tensor, ...]:
    """Return the outputs that `run` filled, or what it made in their place."""
    if not isinstance(ran, Made):
        return outputs
    pairs = zip(ran.results, outputs, strict=True)
    return tuple(made.reshape(output.shape).contiguous() for made, output in pairs)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Finish what `output` began."""
    if out is None or out is result:
        return result
    out.detach().copy_(result)
    return out


def check_no_repeats(name: str, out: Tensor) -> None:
    reach = 1 if out.numel() else 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            got = f"shape {list(out.shape)} with strides {list(out.stride())}"
            checks.refuse(name, "a tensor whose elements do not overlap", got)
        reach += stride * (size - 1)
