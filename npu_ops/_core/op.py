"""Declares an op: registers it under torch.ops.npu_ops, and takes its calls to the dispatcher."""

import functools
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar, get_type_hints

import torch

from npu_ops import dispatch
from npu_ops._core.annotations import is_plain
from npu_ops._core.declaration import Declaration, Out
from npu_ops._core.outputs import Outputs
from npu_ops._core.samples import Sample, Sampler, samples
from npu_ops._core.torch_private import ops_are_observed
from npu_ops.backends.interface import MISS, UNCACHEABLE, Backend, Call, LaunchCache

# All that an op's module needs in order to declare it.
__all__ = ["Arguments", "Out", "Outputs", "Sample", "Sampler", "op", "samples"]

Arguments: TypeAlias = SimpleNamespace  # the schema's arguments, by name
Prepare = Callable[[Arguments, Outputs], Call]
F = TypeVar("F", bound=Callable[..., Any])

OPS: dict[str, Declaration] = {}
_LIBRARY = torch.library.Library("npu_ops", "DEF")
_ONE_OUT = Out()


def op(
    prepare: Prepare,
    *,
    out: Out = _ONE_OUT,
    schema_order: str = "",
    required: Collection[str] = (),
    internal: bool = False,
) -> Callable[[F], F]:
    """Turn a signature and its docstring into an op. The function's body is never run.

    Args:
        prepare: Checks shapes, allocates the outputs and returns the call for a back end. It is
            the fake kernel too, so eager and compiled shapes cannot disagree.
        out: Describes the `out=` form, if the signature has one.
        schema_order: The first names of a released schema whose order is not the signature's.
        required: Arguments that have no default in a released schema.
        internal: Only our own code calls the function, with values that need no conversion.
    """

    def declare(function: F) -> F:
        declared = Declaration(function, out, schema_order.split(), required, internal)
        OPS[declared.name] = declared
        into = _register(declared, prepare, into=True) if declared.out.tensors else None
        wrapper = declared.wrapper(_register(declared, prepare, into=False), into)
        function.__annotations__ = get_type_hints(function)  # help() need not show converters
        return functools.update_wrapper(wrapper, function)  # type: ignore[return-value]

    return declare


def convert(name: str, **given: Any) -> Arguments:
    """Return the arguments as an op's `prepare` would get them. Options may be left out."""
    values = OPS[name].options | given
    for key, (converter, optional) in OPS[name].converters.items():
        if key in given and not (optional and given[key] is None):
            values[key] = converter.convert(key, given[key], *(values[x] for x in converter.reads))
    return Arguments(**values)


def run_kernel(declared: Declaration, call: Call, args: Arguments) -> tuple[Backend | None, object]:
    values = vars(args)
    options = {
        name: value
        for name, unset in declared.options.items()
        if (value := values[name]) is not unset and (unset is None or value != unset)
    }
    return dispatch.run(declared.name, call, args.backend, options)


def skip_kernel(declared: Declaration, call: Call, args: Arguments) -> tuple[None, None]:
    return None, None


def _register(declared: Declaration, prepare: Prepare, into: bool) -> Callable[..., Any]:
    """Define one form of an op. Return what calls it, with the schema's arguments in order."""
    name = _LIBRARY.define(declared.schema(into))
    registered = getattr(torch.ops.npu_ops, name).default
    outs = [each.rstrip("?") for each in declared.out.tensors if into]
    names = [each.name for each in declared.arguments]
    # torch leaves out trailing arguments that equal their defaults.
    defaults = (*outs, *(each.default for each in declared.arguments))
    # A caller of torch.ops has passed by the wrapper's checks.
    checked = [(x.name, x.converter) for x in declared.arguments if not is_plain(x.converter)]
    checked = [(key, x) for key, x in checked if key != "backend" and not x.expands_to]
    wrap = _RESULTS["()" if into else declared.returns]
    caches: dict[str, LaunchCache] = {}

    def execute(given: tuple[Any, ...], run: Callable[..., Any]) -> tuple[Any, Any, Any]:
        inputs = given[len(outs) :]
        values = dict(zip(names, inputs, strict=True))
        for key, converter in checked:
            if values[key] is not None:
                values[key] = converter.convert(key, values[key])
        args, outputs = Arguments(**values), Outputs(dict(zip(outs, given, strict=False)), inputs)
        backend, ran = run(declared, prepare(args, outputs), args)
        return backend, ran, wrap(outputs.finish(ran))

    def run_and_record(*given: Any) -> Any:
        nonlocal caches
        backend, ran, results = execute(given, run_kernel)
        if backend.launch_cache is not None:
            if backend.name not in caches:  # a new dict, since other threads may be reading it
                caches = caches | {backend.name: backend.launch_cache(len(outs) + declared.written)}
            caches[backend.name].record(given, ran, results)
        return results

    def repeat_or(otherwise: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        for cache in caches.values():
            if (results := cache.repeat(given)) is not UNCACHEABLE:
                # The tensors are ordinary ones, for which torch's dispatcher would only cost time.
                return run_and_record(*given) if results is MISS else results
        return otherwise(*given)

    def kernel(*given: Any) -> Any:
        return repeat_or(run_and_record, given + defaults[len(given) :])

    def fake_kernel(*given: Any) -> Any:
        return execute(given + defaults[len(given) :], skip_kernel)[2]

    def call(*given: Any) -> Any:
        return registered(*given) if ops_are_observed() else repeat_or(registered, given)

    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    # The ops are for inference: results never require grad.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(registered, fake_kernel, lib=_LIBRARY)
    return call


_RESULTS: dict[str, Callable[[list[torch.Tensor]], object]] = {
    "Tensor": lambda results: results[0],
    "(Tensor, Tensor)": tuple,
    "Tensor[]": list,
    "()": lambda results: None,
}
