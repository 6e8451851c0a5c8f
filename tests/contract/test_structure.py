"""The package's shape: the direction of its imports, its folders and its docstrings."""

import ast
import graphlib
import re
from pathlib import Path

import npu_ops
from npu_ops.backends.interface import FAMILIES

PACKAGE = Path(npu_ops.__file__).parent
MODULES = {
    ".".join(x.relative_to(PACKAGE.parent).with_suffix("").parts): x for x in PACKAGE.rglob("*.py")
}
# A module may import only from its own part, and from parts on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["bench"],
    ["compat", "integrations", "distributed", "testing"],
    ["__init__"],
    ["cache", "_pickle_names", "integrations.pypto_graph"],
    ["kernels"],  # each back end's modules that are named after op families, and what only they use
    ["ops"],
    ["_core.op"],
    ["_core.declaration"],
    ["dispatch"],
    ["backends", "_core.outputs"],
    ["backends.torch_npu", "backends.pypto", "backends.triton"],
    ["backends.cpu"],
    ["backends.reference", "backends.ascend", "_C"],
    ["backends.interface"],
    ["batch"],
    ["layout", "formats"],
    ["_core", "_torch_import"],
    ["errors", "_progress"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def part_of(names):
    if names[:1] in (["backends"], ("backends",)) and {
        *FAMILIES,
        "operands",
        "kernels",
        "hooks",
        "launch",
    } & set(names[2:3]):
        return "kernels"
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


def test_no_modules_import_each_other():
    uses = {
        name: {".".join(x[:end]) for x in imports_of(path) for end in (-1, None)} & set(MODULES)
        for name, path in MODULES.items()
    }
    assert set(graphlib.TopologicalSorter(uses).static_order()) == set(MODULES)


def test_every_layer_has_the_same_families():
    for folder in ("npu_ops/ops", "npu_ops/backends/reference", "csrc/ops", "tests/ops"):
        names = {x.name for x in (PACKAGE.parent / folder).glob("[a-z]*") if x.is_dir()}
        assert names == set(FAMILIES), folder


def test_every_module_says_what_it_is_for():
    docstrings = {
        name: ast.get_docstring(ast.parse(x.read_text("utf-8"))) for name, x in MODULES.items()
    }
    assert [name for name, text in docstrings.items() if len((text or "").split()) < 4] == []


def test_torchs_private_names_are_in_one_module_and_the_devices_in_another():
    private = re.compile(r"\btorch(?!\.ops\._C_ascend)(\.\w+)*\._[a-zA-Z]")
    users = [name for name, path in MODULES.items() if private.search(path.read_text("utf-8"))]
    assert sorted(users) == ["npu_ops._core.torch_private", "npu_ops.compat.device.torch_private"]
