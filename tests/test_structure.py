"""The package's public names, and the direction of its imports."""

import ast
import importlib
import inspect
import json
from pathlib import Path

import pytest

import npu_ops

PACKAGE = Path(npu_ops.__file__).parent
# A module may import only from its own part, and from parts on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["bench"],
    ["compat", "integrations", "distributed", "testing"],
    ["__init__"],
    ["cache"],
    ["ops"],
    ["dispatch"],
    ["backends"],
    ["backends.cpu", "backends.torch_npu", "backends.pypto", "backends.triton"],
    ["backends.reference", "backends.ascend", "_C"],
    ["backends.calls", "backends.interface"],
    ["chips"],
    ["layout", "codes", "cache_modes", "limits", "settings"],
    ["checks"],
    ["errors"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
PUBLIC = json.loads((Path(__file__).parent / "data/public_api.json").read_text())


def part_of(names):
    return next((x for x in (".".join(names[:2]), *names[:1]) if x in DEPTH), None)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), each.name] for each in node.names)


def test_imports_flow_one_way():
    upward = set()
    for path in PACKAGE.rglob("*.py"):
        own = part_of(path.relative_to(PACKAGE).with_suffix("").parts)
        assert own is not None, f"{path} is in no layer"
        for top, *names in imports_of(path):
            used = part_of(names) or "__init__"
            if top == "npu_ops" and used != own and DEPTH[used] <= DEPTH[own]:
                upward.add((str(path.relative_to(PACKAGE)), used))
    assert not upward


def parameters_of(function):
    """As in a signature, without the annotations."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def described(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_exception = inspect.isclass(value) and issubclass(value, Exception)
        found[name] = parameters_of(value) if callable(value) and not is_exception else None
        for member in dir(value) if inspect.isclass(value) else ():
            owner = next(each for each in value.__mro__ if member in vars(each))
            if owner.__module__.startswith("npu_ops") and not member.startswith("_"):
                method = getattr(value, member)
                found[f"{name}.{member}"] = (
                    parameters_of(method) if inspect.isroutine(method) else None
                )
    return found


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_and_their_parameters(module):
    """A release may add to the list. It may not drop or change what is there."""
    assert described(importlib.import_module(module)) == PUBLIC[module]
