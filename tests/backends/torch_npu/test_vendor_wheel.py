"""The torch_npu back end and the stand-in, beside the real wheel."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vendor_wheel

from npu_ops import compat
from npu_ops.backends.ascend.chips import CHIPS

pytestmark = pytest.mark.ascend
OPERATORS = [name for name in compat.torch_npu.__all__ if name.startswith("npu_")]
FLOAT, QUANT = "npu_lightning_indexer", "npu_quant_lightning_indexer"
BLOCK, ROW = "npu_dynamic_block_quant", "npu_dynamic_quant"
ATTEND, PACKED = "npu_sparse_flash_attention", "npu_kv_quant_sparse_flash_attention"


def python(*arguments, path=(), **settings):
    path = *path, Path(compat.__file__).parents[2]
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def served():
    done = python(Path(__file__).with_name("on_fake_npu.py"), path=[Path(__file__).parents[2]])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("chip", CHIPS)
def test_npu_tensors_go_to_the_vendor_then_to_pypto_then_to_the_reference(served, chip):
    def on_a5(operator, otherwise):
        return operator if chip == "A5" else otherwise

    slow = f".*slow reference .torch_npu: .*the limit on {chip} with CANN 9.2.; pypto: "
    expected = {
        "described": f"torch_npu .the vendor's operators, on {chip} with CANN 9.2.",
        "unsorted, unmasked": QUANT,
        "128 heads": on_a5("aten ops alone", "pypto indexer_ragged"),
        "with scores": on_a5("aten ops alone", "pypto indexer_scored"),
        "decode": QUANT,
        "decode, 64 channels": on_a5("aten ops alone", "pypto indexer_decode"),
        "the same, int64": on_a5("aten ops alone", "pypto indexer_ragged"),
        "blocks": BLOCK,
        "e5m2 blocks": on_a5(BLOCK, slow + "it writes only int8."),
        "hifloat8 blocks": on_a5(BLOCK, slow + "it does not implement round_mode=round."),
        "flash": on_a5(BLOCK, slow + "it writes only int8."),
        "int8 flash": on_a5(BLOCK, "pypto quantise_rows"),
        "rows": ROW,
        "grouped rows": ROW,
        "fp8 tensor": on_a5(ROW, slow + "it does not implement quant_mode=pertensor."),
        "attention, torch.int8": PACKED,
        "attention, torch.float8_e4m3fn": on_a5(PACKED, ATTEND),
        "write": "npu_scatter_nd_update_",
    }
    by_dtype = {
        "attention": ATTEND,
        "int8": QUANT,
        "bf16": FLOAT,
        "fp8": on_a5(QUANT, "aten ops alone"),
    }
    for dtype, operator in by_dtype.items():
        for layout in ("BSND", "BNSD", "TND"):
            expected |= {f"{dtype} {layout} {page_size}": operator for page_size in (None, 128)}
    assert set(served[chip]) == set(expected)
    assert {
        name: got for name, got in served[chip].items() if not re.fullmatch(expected[name], got)
    } == {}


def test_pypto_is_not_chosen_where_it_would_only_simulate(served):
    assert "pypto: ASCEND_HOME_PATH is not set" in served["no CANN path"]


@pytest.mark.parametrize("name", OPERATORS)
def test_the_stand_ins_signatures_are_the_wheels(torch_npu, name):
    def described(schema):
        arguments = [
            (x.name, str(x.type), x.kwarg_only, x.has_default_value(), x.default_value, x.is_write)
            for x in schema.arguments
        ]
        return arguments, [(str(x.type), x.is_write) for x in schema.returns]

    # The compiled library says `input` where the listing says `self`.
    theirs = torch._C.parse_schema(vendor_wheel.schema(name).replace(" self,", " input,"))
    # Ours is made from the Python function's signature, so this holds both.
    assert described(getattr(torch.ops.npu, name).default._schema) == described(theirs)


def test_the_stand_ins_results_have_the_wheels_shapes_and_dtypes():
    query, key = torch.ones(3, 8, 128).half(), torch.ones(40, 1, 128).half()
    ends = torch.tensor([1, 3], dtype=torch.int32)
    tnd = {"layout_query": "TND", "layout_key": "TND", "sparse_count": 5}
    tnd |= {"actual_seq_lengths_query": ends, "actual_seq_lengths_key": ends}
    factors = query[..., 0], query[..., 0], key[..., 0]
    latent, rope = torch.ones(3, 8, 512).half(), query[..., :64]
    chosen, rows = torch.zeros(3, 1, 2).int(), torch.zeros(3, 1, 656).char()
    roped, with_lse = {"query_rope": rope, "key_rope": rope[:, :1]}, {"return_softmax_lse": True}
    batched = {name: x[None] for name, x in roped.items()}
    kv = {name.replace("_key", "_kv"): x for name, x in tnd.items() if name != "sparse_count"}
    calls = [
        (FLOAT, (query, key, factors[0]), tnd),
        (FLOAT, (query[None], key[None], factors[0][None]), {"return_value": True}),
        (QUANT, (query.char(), key.char(), *factors, 0, 0), tnd),
        (BLOCK, (query,), {"dst_type": 292, "row_block_size": 64, "col_block_size": 64}),
        (ROW, (query,), {}),
        (ROW, (query,), {"dst_type": 291, "quant_mode": "pertensor"}),
        ("npu_scatter_nd_update_", (query.clone(), ends[:1, None], query[:1]), {}),
        (ATTEND, (latent, latent[:, :1], None, chosen, 0.1), roped | kv),
        (ATTEND, (latent, latent[:, :1], None, chosen, 0.1), roped | kv | with_lse),
        (ATTEND, (latent[None], latent[None, :, :1], None, chosen[None], 0.1), batched | with_lse),
        (PACKED, (torch.ones(3, 8, 576).half(), rows, rows, chosen, 0.1, 2, 2), kv),
    ]
    libraries = vendor_wheel.define(OPERATORS)
    try:
        for name, arguments, options in calls:
            ours = getattr(compat.torch_npu, name)(*arguments, **options)
            on_meta = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda x: x.to("meta"), (arguments, options)
            )
            theirs = getattr(torch.ops.npu, name)(*on_meta[0], **on_meta[1])
            kinds = torch.utils._pytree.tree_map(lambda x: (x.shape, x.dtype), (ours, theirs))
            assert kinds[0] == kinds[1], name
    finally:
        for library in libraries:
            library._destroy()


def test_the_constants_and_chip_numbers_are_those_in_the_wheels_headers():
    header = (vendor_wheel.PACKAGE / "include/acl/acl_base_rt.h").read_text()
    acl_names = {"float32": "float", "bfloat16": "bf16", "float8_e8m0fnu": "float8_e8m0"}
    constants = {name: x for name, x in vars(compat.torch_npu).items() if type(x) is int}
    assert len(constants) > 4
    for name, number in constants.items():
        acl_name = acl_names.get(name, name.removesuffix("fn_x2")).upper()
        assert f"ACL_{acl_name} = {number - 256}," in header

    [header] = vendor_wheel.PACKAGE.glob("include/**/NpuVariables.h")
    for chip in CHIPS.values():
        assert (
            f"{chip.device_name.partition('PR')[0]} = {chip.soc_versions[0]}" in header.read_text()
        )


def test_the_cure_for_torch_npu_without_cann():
    path = [vendor_wheel.PACKAGE.parent]
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in python("-c", "import torch", path=path).stderr
    program = """
import torch
from npu_ops import compat, dispatch
print(dispatch.unusable_reason("torch_npu"))
compat.install("A2")
import torch_npu
print(torch_npu.npu_dynamic_quant(torch.ones(1, 2).half())[0].tolist())
"""
    done = python("-c", program, path=path, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert re.fullmatch(r"torch_npu does not import: .*\n\[\[127, 127]]\n", done.stdout), (
        done.stderr
    )


def test_mindiesd_runs_unchanged_on_the_stand_in(tmp_path):
    program = """
import pytest, torch, npu_ops
from npu_ops import compat
from support.inputs.quantisation import assert_same, gaussian
from support.oracles.quantisation import block_quant
compat.install("A5")
from mindiesd.layers.quant.block_quant import fa_block_quant_preprocess as theirs

x = gaussian(1, 3, 300, 128)
assert_same(theirs(x), block_quant(x, 128, 128, "e4m3"))
given = {"input_tensor": x.transpose(1, 2), "block_size": 256, "layout": "BSND"}
assert_same(theirs(**given), block_quant(x, 256, 128, "e4m3"))
ours = npu_ops.fa_block_quant_preprocess(**given)
torch.testing.assert_close(theirs(**given), ours, rtol=0, atol=0)
compat.install("A2")
with pytest.raises(npu_ops.ParametersInvalid, match="expected int8, got float8_e4m3fn"):
    theirs(x)
"""
    path = [vendor_wheel.VENDOR / "mindiesd-3.1.0", Path(__file__).parents[2]]
    done = python("-c", program, path=path, HOME=str(tmp_path))  # it keeps logs there
    assert done.returncode == 0, done.stderr
