"""Reads the package's source without importing it, so that no optional package is needed."""

import ast
import functools
from pathlib import Path
from typing import NamedTuple

from docgen import ROOT


class Definition(NamedTuple):
    module: str
    node: ast.AST


def _path(module: str) -> Path:
    stem = ROOT.joinpath(*module.split("."))
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


@functools.cache
def parse(module: str) -> ast.Module:
    return ast.parse(_path(module).read_text("utf-8"))


def find(module: str, name: str) -> Definition | None:
    """Follow a global name to its definition, or return None if that is outside the package."""
    body = [x for node in parse(module).body for x in _statements(node)]
    for node in reversed(body):  # the last definition wins, as it does after overloads
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return Definition(module, node)
            case ast.Assign([ast.Name(target)], value) if target == name:
                return Definition(module, value)
            case ast.AnnAssign(ast.Name(target), _, ast.expr() as value) if target == name:
                return Definition(module, value)
            case ast.ImportFrom(str(origin), aliases) if origin.startswith("npu_ops"):
                for alias in (x for x in aliases if (x.asname or x.name) == name):
                    if origin != module and (found := find(origin, alias.name)):
                        return found
                    if _path(inner := f"{origin}.{alias.name}").exists():
                        return Definition(inner, parse(inner))
    return None


def _statements(node: ast.stmt) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.Try) else [node]


def evaluate(module: str, node: ast.AST) -> object:
    """Compute a constant expression, which may name the constants of any module."""
    return eval(ast.unparse(node), {}, _Constants(module))


class _Constants(dict[str, object]):
    def __init__(self, module: str) -> None:
        self._module = module

    def __missing__(self, name: str) -> object:
        if (found := find(self._module, name)) is None:
            raise KeyError(name)  # eval then tries the built-in names
        return _Constants(found.module) if isinstance(found.node, ast.Module) else evaluate(*found)

    __getattr__ = __missing__
