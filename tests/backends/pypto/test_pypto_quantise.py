"""Our PyPTO quantiser in the interpreter, byte for byte."""

import random

import pytest
import torch

import npu_ops
from npu_ops import BackendUnavailable

from support.inputs.quantisation import assert_same, awkward, every_value, gaussian
from support.oracles import quantisation as quant_oracle

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize(
    ("x", "rows", "columns", "min_scale"),
    [
        (torch.cat([every_value(torch.bfloat16).view(-1, 256), gaussian(301, 256)]), 1, 128, 0),
        (awkward((2, 70, 50), torch.float32, random.Random(5)).mT, 3, 20, 50),
    ],
    ids=["in place", "ragged"],
)
def test_blocks(x, rows, columns, min_scale):
    options = {"row_block_size": rows, "col_block_size": columns, "min_scale": min_scale}
    actual = npu_ops.npu_dynamic_block_quant(x, **options, backend="pypto")
    assert_same(actual, quant_oracle.block_quant(x, rows, columns, "int8", min_scale))


def test_attention_blocks_into_strided_outputs():
    x = gaussian(2, 2, 256, 128, dtype=torch.half)
    x[0, 0, :128] = 0
    out = torch.ones(2, 2, 128, 256).char().mT, torch.ones(2, 2, 2, 2)[..., :1]
    npu_ops.fa_block_quant_preprocess(x, dst_type=torch.int8, out=out, backend="pypto")
    assert_same(out, quant_oracle.block_quant(x, 128, 128, "int8"))


def test_whole_rows():
    codes, scales = npu_ops.npu_dynamic_quant(x := gaussian(19, 7168), backend="pypto")
    assert_same((codes, scales[:, None]), quant_oracle.block_quant(x, 1, 7168, "int8"))


@pytest.mark.parametrize(
    ("width", "options", "reason"),
    [
        (8, {"dst_type": torch.float8_e4m3fn}, "only int8"),
        (8, {"quant_mode": "pertensor"}, "does not implement quant_mode=pertensor"),
        (65537, {}, "blocks of up to 65536"),
    ],
)
def test_what_the_kernel_does_not_take(width, options, reason):
    with pytest.raises(BackendUnavailable, match=reason):
        npu_ops.npu_dynamic_quant(gaussian(2, width), **options, backend="pypto")
