"""The support matrix, from each back end's `@kernel` declarations."""

import ast
import functools

from npu_ops._core.op import OPS
from npu_ops.backends import BACKENDS

from docgen import ROOT, source
from docgen.tables import table

_FAST = [name for name in BACKENDS if name != "reference"]


@functools.cache
def declared(backend: str) -> dict[str, frozenset[str]]:
    """The back end's ops, each with the options that its kernel implements."""
    found = {}
    for path in ROOT.glob(f"npu_ops/backends/{backend}/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        functions = (x for x in source.parse(module).body if isinstance(x, ast.FunctionDef))
        for call in (x for function in functions for x in function.decorator_list):
            if (given := _keywords(module, call)) is not None:
                options = source.evaluate(module, given["supports"]) if "supports" in given else ()
                ops = source.evaluate(module, ast.List(call.args))
                found |= dict.fromkeys(ops, frozenset(options))
    return dict(sorted(found.items()))


def _keywords(module: str, decorator: ast.expr) -> dict[str, ast.expr] | None:
    """Those given to `kernel`, directly or through a `partial`. None for another decorator."""
    if not isinstance(decorator, ast.Call):
        return None
    match source.find(module, ast.unparse(decorator.func)):
        case _, ast.FunctionDef("kernel"):
            return {x.arg: x.value for x in decorator.keywords}
        case _, ast.Call(ast.Name("partial"), [ast.Name("kernel")], earlier):
            return {x.arg: x.value for x in (*earlier, *decorator.keywords)}
    return None


def kernels() -> str:
    def cell(backend: str, op: str) -> str:
        if op not in declared(backend):
            return "no"
        return "in part" if _missing(backend, op) else "yes"

    rows = [(f"`{op}`", *(cell(x, op) for x in _FAST)) for op in declared("reference")]
    return table(("op", *(f"`{x}`" for x in _FAST)), rows)


def missing_options() -> str:
    rows = [
        (f"`{backend}`", f"`{op}`", ", ".join(f"`{x}`" for x in missing))
        for backend in _FAST
        for op in declared(backend)
        if (missing := _missing(backend, op))
    ]
    return table(("back end", "op", "options that it does not implement"), rows)


def _missing(backend: str, op: str) -> list[str]:
    # One declaration may serve several ops, and then it lists the options of them all.
    offered = {x for x in declared("reference")[op] if x.partition("=")[0] in OPS[op].options}
    has = declared(backend)[op]
    return sorted(x for x in offered - has if x.partition("=")[0] not in has)
