"""Reads an op's signature, and derives its schemas and its Python wrapper from it."""

import inspect
import json
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import torch_private
from npu_ops._core.annotations import INTEGERS, WRITTEN, Converter, converter_of

NO_DEFAULT = inspect.Parameter.empty
_BACKEND = Converter("str", lambda name, value: dispatch.as_backend_name(value)), True


class Out(NamedTuple):
    """The tensors that an op's `_into` form fills, and how they follow from `out=`.

    Attributes:
        tensors: Their names in the schema. An optional one ends in "?".
        parameter: The keyword that gives them: a tensor, or else one for each of `tensors`.
        flag: An argument that asks for a second result, in float32. `out=` gives only the first.
        second_shape: That result's shape, from the first result.
        allocate: For an op that also writes to an argument, and so has no other form. It makes the
            tensors from the arguments that it names.
    """

    tensors: tuple[str, ...] = ("out",)
    parameter: str = "out"
    flag: str | None = None
    second_shape: Callable[[Tensor], Sequence[int]] = lambda out: out.shape
    allocate: Callable[..., Any] | None = None


class Argument(NamedTuple):
    """An argument of the schema."""

    name: str
    converter: Converter
    type: str
    default: Any

    def __str__(self) -> str:
        if self.default is NO_DEFAULT:
            return f"{self.type} {self.name}"
        text = json.dumps(self.default) if isinstance(self.default, str) else str(self.default)
        return f"{self.type} {self.name}={text.removeprefix('torch.')}"


class Declaration:
    def __init__(
        self,
        function: Callable[..., Any],
        out: Out,
        order: Sequence[str],
        required: Collection[str],
        internal: bool,
    ) -> None:
        self.function, self.name = function, function.__name__.lstrip("_")
        self._signature = inspect.signature(function)
        named = {x.name: x for x in self._signature.parameters.values() if x.kind != x.VAR_KEYWORD}
        self._internal = internal
        self._ignored = set(self._signature.parameters) - set(named)
        self.out = out if out.parameter in named else Out((), allocate=out.allocate)
        self.converters = {
            name: _BACKEND if name == "backend" else converter_of(each.annotation)
            for name, each in named.items()
            if not (internal and name == out.parameter)
        }
        tensors = [name for name, (x, _) in self.converters.items() if x.schema_type == "Tensor"]
        self.options: dict[str, Any] = {}  # each with the value that leaves it unset
        self._allocated = [x.rstrip("?") for x in out.tensors if out.allocate]
        arguments = [
            Argument(name, WRITTEN, "Tensor" + "?" * (name not in out.tensors), NO_DEFAULT)
            for name in self._allocated
        ]
        for name, (converter, optional) in self.converters.items():
            if converter is INTEGERS:  # a list goes to the device of the first other tensor
                like = tuple(each for each in tensors if each != name)[:1]
                self.converters[name] = replace(converter, reads=like), optional
            if name == out.parameter:
                continue
            default = _schema_default(name, named[name].default, converter, optional)
            kind = converter.schema_type + "?" * optional
            for part in converter.expands_to or [name]:
                shown = NO_DEFAULT if name in required else default
                arguments.append(Argument(part, converter, kind, shown))
                if default is not NO_DEFAULT and name != "backend":
                    self.options[part] = default
        self.arguments = sorted(arguments, key=lambda x: [*order, x.name].index(x.name))
        self.written = sum(each.converter.written for each in arguments)

    @property
    def returns(self) -> str:
        known = {Tensor: "Tensor", tuple[Tensor, Tensor]: "(Tensor, Tensor)"}
        return "()" if self.written else known.get(self._signature.return_annotation, "Tensor[]")

    def schema(self, into: bool) -> str:
        outs = [f"Tensor{'?' * x.endswith('?')} {x.rstrip('?')}" for x in self.out.tensors if into]
        parts = [*outs, *map(str, self.arguments)]
        for place in range(len(outs) + self.written):  # what is written comes first
            parts[place] = parts[place].replace("Tensor", f"Tensor({chr(97 + place)}!)", 1)
        suffix, returns = ("_into", "()") if into else ("", self.returns)
        return f"{self.name}{suffix}({', '.join(parts)}) -> {returns}"

    def wrapper(self, call: Any, call_into: Any) -> Any:
        """Return a function with the declared signature, which converts and calls the op.

        It is generated, as dataclasses' methods are, because binding arguments at run time would
        cost more than a small op does. torch.compile needs it to have its own module's globals.
        """
        cells = {"_call": call, "_into": call_into, "_warn": _warn_of_ignored, "_Tensor": Tensor}
        cells |= {"_shape": self.out.second_shape, "_allocate": self.out.allocate}
        cells["_float32"] = torch.float32
        lines = [f"if {each}: _warn({self.name!r}, ', '.join({each}))" for each in self._ignored]
        for name, (converter, optional) in () if self._internal else self.converters.items():
            cells[f"_as_{name}"] = converter.convert
            value = f"_as_{name}({', '.join([repr(name), name, *converter.reads])})"
            needed = " and ".join([f"{name} is not None"] * optional + self._tests(name)) or True
            lines.append(f"if {needed}: {', '.join(converter.expands_to or [name])} = {value}")
        parameters = self._signature.parameters.values()
        bare = inspect.Signature([inspect.Parameter(x.name, x.kind) for x in parameters])
        source = f"def make({', '.join(cells)}):\n def {self.function.__name__}{bare}:\n"
        source += "".join(f"  {line}\n" for line in lines + self._calling_lines())
        source += f" return {self.function.__name__}"
        made: dict[str, Any] = {}
        exec(compile(source, f"<npu_ops.{self.name}>", "exec"), self.function.__globals__, made)
        wrapper = made["make"](**cells)
        wrapper.__defaults__ = self.function.__defaults__
        wrapper.__kwdefaults__ = self.function.__kwdefaults__
        return wrapper

    def _tests(self, name: str) -> list[str]:
        """Conditions that spare the usual values a call of their converter."""
        kind, default = (
            self.converters[name][0].schema_type,
            self._signature.parameters[name].default,
        )
        if kind == "Tensor":
            return [f"(type({name}) is not _Tensor or {name}.is_nested)"]
        if kind == "bool":
            return [f"{name} is not True", f"{name} is not False"]
        if isinstance(default, str | int | float) and default == self.options.get(name):
            return [f"(type({name}) is not {type(default).__name__} or {name} != {default!r})"] * (
                kind != "SymInt"
            )
        return []

    def _calling_lines(self) -> list[str]:
        given = ", ".join(x.name for x in self.arguments)
        (tensors, out, flag, _, allocate) = self.out
        if allocate is not None:
            names = ", ".join(self._allocated)
            reads = ", ".join(inspect.signature(allocate).parameters)
            return [f"{names} = _allocate({reads})", f"_call({given})", f"return {names}"]
        if self.written:
            result = self._signature.return_annotation and self.arguments[0].name
            return [f"_call({given})", f"return {result}"]
        if not tensors:
            return [f"return _call({given})"]
        if flag is None:
            into = f"_into({'*' * (len(tensors) > 1)}{out}, {given})"
            return [f"if {out} is None: return _call({given})", into, f"return {out}"]
        return [
            f"if {out} is None:",
            f" _results = _call({given})",
            f" return (_results[0], _results[1]) if {flag} else _results[0]",
            f"_second = {out}.new_empty(_shape({out}), dtype=_float32) if {flag} else None",
            f"_into({out}, _second, {given})",
            f"return ({out}, _second) if {flag} else {out}",
        ]


def _schema_default(name: str, default: Any, converter: Converter, optional: bool) -> Any:
    if converter.default is not None:
        return converter.default
    if default is NO_DEFAULT or (default is None and (optional or "?" in converter.schema_type)):
        return default
    return converter.convert(name, default)


@torch_private.run_while_tracing  # a graph cannot hold a warning
def _warn_of_ignored(op: str, names: str) -> None:
    warnings.warn(f"npu_ops.{op} ignores {names}", stacklevel=3)
