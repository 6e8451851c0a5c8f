"""The real torch_npu wheel's schemas and meta functions, read without importing it."""

import ast
import math
import re
from pathlib import Path
from unittest.mock import MagicMock

import torch

VENDOR = Path(__file__).parents[3] / ".venv" / "vendor"
PACKAGE = VENDOR / "torch_npu-2.13.0" / "torch_npu"


def schema(name):
    listing = (PACKAGE / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    [found] = re.findall(rf"func: ({name}\(.*)", listing)
    return found


def define(names):
    """Give torch.ops.npu these operators, for as long as the result is kept."""
    schemas, metas = (
        torch.library.Library("npu", "FRAGMENT"),
        torch.library.Library("npu", "IMPL", "Meta"),
    )
    for name in names:
        schemas.define(schema(name))

    def wanted(node):
        if isinstance(node, ast.FunctionDef):
            decorators = {ast.unparse(each) for each in node.decorator_list}
            return any(f"impl(m, '{name}')" in decorators for name in names)
        return isinstance(node, ast.Assign) and ast.unparse(node).startswith("TORCH_")

    tree = ast.parse((PACKAGE / "op_plugin/meta/_meta_registrations.py").read_text())
    tree.body = list(filter(wanted, tree.body))
    scope = {"torch": torch, "math": math, "impl": torch.library.impl, "m": metas}
    stubs = {"ops_error": str, "ErrCode": MagicMock(), "get_cann_version": lambda: "9.2.0"}
    exec(compile(tree, "meta", "exec"), scope | stubs)
    return schemas, metas
