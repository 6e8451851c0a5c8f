"""The direction of the package's imports."""

import ast
from pathlib import Path

import npu_ops

PACKAGE = Path(npu_ops.__file__).parent
# A module may import only from its own part, and from parts on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["bench"],
    ["compat", "integrations", "distributed", "testing"],
    ["__init__"],
    ["cache", "_pickle_names", "integrations.pypto_graph"],
    ["backends.cpu", "backends.torch_npu", "backends.pypto", "backends.triton"],
    ["backends.reference", "backends.ascend", "_C"],
    ["ops", "_core.op", "dispatch", "backends"],
    ["backends.interface"],
    ["layout", "formats"],
    ["_core"],
    ["errors"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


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
