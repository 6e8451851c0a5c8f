"""Bad arguments to the quantisation ops are named, with their values, before any write."""

import pytest
import torch

import npu_ops

X = torch.ones(4, 256)
FP8 = torch.float8_e4m3fn
GOOD = {
    "npu_dynamic_block_quant": {"x": X},
    "npu_dynamic_quant": {"input": X},
    "block_dequant": {"y": X.char(), "scale": torch.ones(4, 2)},
    "fa_block_quant_preprocess": {"input_tensor": X[None, None]},
    "per_token_quant": {"x": X},
    "per_token_quant_padding": {"x": X},
    "masked_per_token_quant": {"x": X[None], "recv_expert_count": [4]},
}
FORMATS = [
    ({"dst_type": 2}, r"dst_type: expected one of int8 \(1 or 258\).*got 2$"),
    ({"dst_type": 36}, "dst_type: .*got 36"),
    ({"dst_type": 2**70}, f"dst_type: .*got {2**70}"),
    ({"dst_type": True}, "dst_type: .*got bool True"),
    ({"dst_type": "int8"}, "dst_type: expected a torch dtype or .*got str 'int8'"),
    ({"dst_type": torch.uint8}, "dst_type: .*got torch.uint8"),
    ({"dst_type": torch.quint4x2}, "got torch.quint4x2, which is int4"),
    ({"dst_type": 16}, "got 16, which is int4"),
]
PER_TOKEN = [
    ({"x": X[0]}, r"x: expected \d dimensions .*got shape \[256\]"),
    ({"x": None}, "x: expected a tensor"),
    ({"block_size": 0}, "block_size: expected 1 to .*got 0"),
    ({"block_size": 128.0}, "block_size: expected an integer, got float"),
    ({"block_size": 2**63}, f"block_size: .*got {2**63}"),
    ({"use_ue8m0": "yes"}, "use_ue8m0: expected True or False"),
    ({"fine_grained_range": 7}, "fine_grained_range: expected True or False"),
]
SMOOTH = torch.ones(2, 256)
BAD = {
    "npu_dynamic_block_quant": [
        *FORMATS,
        ({"x": X[0]}, r"x: expected 2 or 3 dimensions .*got shape \[256\]"),
        ({"x": X[None, None]}, r"x: .*got shape \[1, 1, 4, 256\]"),
        ({"x": X.double()}, "x: expected dtype .*got torch.float64"),
        ({"row_block_size": 0}, "row_block_size: .*got 0"),
        ({"col_block_size": -128}, "col_block_size: .*got -128"),
        ({"min_scale": -1}, "min_scale: .*got -1"),
        ({"min_scale": torch.nan}, "min_scale: .*got nan"),
        ({"min_scale": 10**400}, "min_scale: expected a number that fits"),
        ({"min_scale": "0"}, "min_scale: expected a number"),
        ({"round_mode": "floor"}, "round_mode: .*got 'floor'"),
        ({"round_mode": "round"}, "round_mode: expected 'rint', since dst_type is int8"),
        ({"dst_type": 290}, "round_mode: expected 'round', since dst_type is hifloat8"),
        ({"dst_type_max": 15}, "dst_type_max: expected 0, since dst_type is int8, got 15"),
    ],
    "npu_dynamic_quant": [
        *FORMATS,
        ({"input": X[0]}, "input: expected 2 or more dimensions"),
        ({"input": X.int()}, "input: expected dtype .*got torch.int32"),
        ({"quant_mode": "perchannel"}, "quant_mode: .*pertensor, got 'perchannel'"),
        ({"dst_type": 290, "dst_type_max": 1e5}, "dst_type_max: .*32768, got 100000"),
        ({"smooth_scales": SMOOTH}, r"smooth_scales: expected shape \[256\], got \[2, 256\]"),
        ({"smooth_scales": X[0].to("meta")}, "smooth_scales: expected device cpu"),
        ({"group_index": [2, 4]}, r"smooth_scales: expected shape \[2, 256\], since group_index"),
        ({"group_index": [4], "smooth_scales": SMOOTH}, r"smooth_scales: .*\[1, 256\]"),
        ({"group_index": [], "smooth_scales": SMOOTH[:0]}, "group_index: .*not empty"),
        ({"group_index": [2.0, 4.0], "smooth_scales": SMOOTH}, "group_index: expected dtype"),
        ({"group_index": [2, 2], "smooth_scales": SMOOTH}, r"group_index\[1\]: .*end at 4, got 2"),
        ({"group_index": [-1, 4], "smooth_scales": SMOOTH}, r"group_index\[0\]: .*got -1"),
        ({"group_index": [5, 4], "smooth_scales": SMOOTH}, r"group_index\[0\]: .*got 5"),
        ({"group_index": [3, 2, 4], "smooth_scales": X[:3]}, r"group_index\[1\]: .*got 2"),
        ({"input": X[:0], "group_index": [0, 1], "smooth_scales": SMOOTH}, "end at 0, got 1"),
    ],
    "block_dequant": [
        ({"y": X}, "y: expected dtype .*got torch.float32"),
        ({"y": X[0].char()}, "y: expected 2 or more dimensions"),
        ({"col_block_size": 64}, r"scale: expected shape \[4, 4\], got \[4, 2\]"),
        ({"row_block_size": 0}, "row_block_size: .*got 0"),
        ({"dtype": torch.int8}, "dtype: .*got torch.int8"),
        ({"dtype": "float32"}, "dtype: .*got 'float32'"),
    ],
    "fa_block_quant_preprocess": [
        *FORMATS,
        ({"input_tensor": X[None]}, r"input_tensor: expected 4 dimensions \[B, N, S, D\]"),
        ({"input_tensor": X[None, None].char()}, "input_tensor: expected dtype"),
        ({"layout": "TND"}, "layout: expected one of BNSD, BSND, got 'TND'"),
        ({"block_size": 0}, "block_size: .*got 0"),
    ],
    "per_token_quant": [*PER_TOKEN, ({"x": X.to(FP8)}, "x: expected dtype .*got torch.float8")],
    "per_token_quant_padding": PER_TOKEN,
    "masked_per_token_quant": [
        *PER_TOKEN,
        ({"recv_expert_count": [4, 4]}, r"recv_expert_count: expected shape \[1\], got \[2\]"),
        ({"recv_expert_count": [4.0]}, "recv_expert_count: expected dtype"),
        ({"recv_expert_count": None}, "recv_expert_count: expected a tensor"),
        ({"recv_expert_count": torch.ones(1).int().to("meta")}, "recv_expert_count: .*device cpu"),
    ],
}


@pytest.mark.parametrize(
    ("name", "change", "message"), [(name, *case) for name, cases in BAD.items() for case in cases]
)
def test_bad_arguments(backend, name, change, message):
    with pytest.raises(npu_ops.ParametersInvalid, match=message):
        getattr(npu_ops, name)(**GOOD[name] | change)


@pytest.mark.parametrize("name", list(GOOD)[3:])
def test_a_wrong_out_is_left_untouched(backend, name):
    op = getattr(npu_ops, name)
    codes, scales = (torch.full_like(each, 3) for each in op(**GOOD[name]))
    for out, message in [
        (codes, "out: expected a pair of tensors"),
        ((codes, None), r"out\[1\]: expected a tensor"),
        ((codes.view(torch.uint8), scales), r"out\[0\]: expected dtype torch.float8_e4m3fn"),
        ((codes, scales[..., :1]), r"out\[1\]: expected shape"),
        ((codes, scales.half()), r"out\[1\]: expected dtype torch.float32"),
        ((codes, scales[..., :1].expand_as(scales)), r"out\[1\]: .*do not overlap"),
    ]:
        with pytest.raises(npu_ops.ParametersInvalid, match=message):
            op(**GOOD[name], out=out)
    assert (codes.float() == 3).all()
    assert (scales == 3).all()
