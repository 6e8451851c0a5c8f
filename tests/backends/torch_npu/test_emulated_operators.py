"""The virtual NPU's vendor operators, beside the real wheel's schemas and meta functions."""

import ast
import contextlib
import functools
import math
import re
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import vendor_wheel
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_ops import compat
from npu_ops.compat.device.operators import OPERATORS
from npu_ops.compat.device.operators.samples import Sample, samples_of

pytestmark = pytest.mark.ascend
FROM_SGLANG = "batch_matmul_transpose", "mla_preprocess"
NAMES = [x.name for x in OPERATORS.values() if x.namespace == "npu" and x.name not in FROM_SGLANG]


@pytest.mark.parametrize("name", NAMES)
def test_schemas_are_the_wheels(name):
    # The compiled library says `input` where the listing says `self`.
    theirs = vendor_wheel.schema(re.escape(name)).replace(" self,", " input,")
    assert torch._C.parse_schema(OPERATORS[f"npu::{name}"].schema) == torch._C.parse_schema(theirs)


@functools.cache
def meta_functions():
    source = (vendor_wheel.PACKAGE / "op_plugin/meta/_meta_registrations.py").read_text()
    found = {}
    scope = {"torch": torch, "math": math, "m": None, "ops_error": str, "ErrCode": MagicMock()}
    scope["impl"] = lambda _, name: lambda function: found.setdefault(name, function)
    stubs = {"get_cann_version": lambda *_: "9.1.0", "get_soc_version": lambda: 250}
    npu = SimpleNamespace(utils=SimpleNamespace(_is_gte_cann_version=lambda *_: True))
    stubs["torch_npu"] = SimpleNamespace(**vars(compat.torch_npu) | {"npu": npu})
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.Assign) and "Library" not in ast.unparse(node):
            with contextlib.suppress(NameError, AttributeError):  # it needs the compiled library
                exec(compile(ast.Module([node], []), "meta", "exec"), scope)
    scope |= stubs
    return found


def collective_samples(name):
    ids, weights = torch.zeros(5, 3, dtype=torch.int32), torch.ones(5, 3)
    given = {"expert_ids": ids, "group_ep": "x", "ep_world_size": 16, "ep_rank_id": 1}
    given |= {"moe_expert_num": 32}
    if "dispatch" in name:
        given["x"] = torch.ones(5, 1024).bfloat16()
        more = {"quant_mode": 2, "global_bs": 128, "expert_scales": weights, "tp_world_size": 1}
        return [Sample("plain", given), Sample("int8", given | more)]
    given |= {"expand_x": torch.ones(160, 1024).half(), "expert_scales": weights}
    given |= {
        "assist_info_for_combine": ids.new_ones(160 * 128),
        "ep_send_counts": ids.new_ones(32),
    }
    return [Sample("plain", given)]


# Here the wheel's meta function disagrees with its own binding, which the emulation follows: it
# gives an unused result another shape, or wants an optional argument.
INCONSISTENT = {
    ("npu_moe_init_routing_v2", "static"),
    ("npu_add_rms_norm_dynamic_quant", "one result"),
    ("npu_top_k_top_p", "p"),
}


@pytest.mark.parametrize("name", [x for x in NAMES if x != "npu_convert_weight_to_int4pack"])
def test_results_have_the_wheels_shapes_and_dtypes(name):
    operator = OPERATORS[f"npu::{name}"]
    library = torch.library.Library("wheel", "FRAGMENT")
    try:
        library.define(operator.schema)
        library.impl(name, meta_functions()[name], "Meta")
        for each in samples_of(f"npu::{name}") or collective_samples(name):
            if (name, each.label) in INCONSISTENT:
                continue
            on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), each.arguments)
            theirs = getattr(torch.ops.wheel, name.partition(".")[0])(**on_meta)
            with compat.install("A3", cann="9.1"):
                ours = (
                    operator.fake(**on_meta) if "distribute" in name else operator(**each.arguments)
                )
            kinds = [
                [x is None or (x.shape, x.dtype) for x in tree_leaves(y)] for y in (ours, theirs)
            ]
            assert kinds[0] == kinds[1], each.label
    finally:
        library._destroy()
