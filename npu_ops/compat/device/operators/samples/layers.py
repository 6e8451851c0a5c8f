"""Samples for norms, rotations, linear layers, quantisers and the sampler."""

from collections.abc import Iterator

import torch

from npu_ops.compat.device.operators.samples.drawing import (
    Arguments,
    Draw,
    Sample,
    as_bits,
    samples,
)


@samples("npu::npu_rms_norm")
def _norm(draw: Draw, name: str) -> Iterator[Sample]:
    yield Sample("bfloat16", {"input": draw.bf16(5, 256), "gamma": draw.bf16(256)})
    given = {"input": draw.normal(3, 4, 64).half(), "gamma": draw.normal(4, 64), "epsilon": 0.5}
    yield Sample("two axes", given)


@samples("npu::npu_add_rms_norm", "_C_ascend::npu_add_rms_norm_bias")
def _sum_and_norm(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x1": draw.bf16(5, 256), "x2": draw.bf16(5, 256), "gamma": draw.bf16(256)}
    yield Sample("bfloat16", given | {"epsilon": 0.5})
    if name.endswith("bias"):
        yield Sample("with beta", given | {"beta": draw.bf16(256)})


@samples("npu::npu_rotary_mul")
def _rotary(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = draw.angles(5, 1, 1)
    given: Arguments = {"input": draw.bf16(5, 3, 1, 128)[..., :64], "r1": cos, "r2": sin}
    yield Sample("half", given)
    yield Sample("interleave", given | {"rotary_mode": "interleave"})
    yield Sample("a matrix", given | {"rotate": torch.eye(64).roll(3, 1).bfloat16()})


@samples("npu::npu_interleave_rope")
def _interleave(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = draw.angles(5, 1, 1)
    yield Sample("bfloat16", {"x": draw.bf16(5, 4, 1, 64), "cos": cos, "sin": sin})


@samples("_C_ascend::batch_matmul_transpose", "npu::batch_matmul_transpose")
def _heads(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"tensor_a": draw.bf16(5, 4, 512), "tensor_b": draw.bf16(4, 512, 128)}
    yield Sample("bfloat16", given | {"tensor_c": draw.bf16(5, 4, 128)})


@samples("npu::npu_transpose_batchmatmul")
def _transposed(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"input": draw.bf16(5, 4, 128), "weight": draw.bf16(4, 128, 128)}
    given |= {"perm_x1": [1, 0, 2], "perm_x2": [0, 1, 2], "perm_y": [1, 0, 2]}
    yield Sample("tokens first", given)
    yield Sample("heads first", given | {"input": draw.bf16(4, 5, 128), "perm_x1": [0, 1, 2]})
    yield Sample("split", given | {"batch_split_factor": 2})
    halves = {each: given[each].half() for each in ("input", "weight")}
    yield Sample("to int8", given | halves | {"scale": as_bits(draw.scales(512, near=4))})


@samples("atb::_npu_matmul_add_fp32")
def _accumulate(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x": draw.normal(16, 32).half(), "weight": draw.normal(16, 48).half()}
    yield Sample("float16", given | {"C": draw.normal(32, 48)})


@samples("npu::npu_quant_matmul")
def _quantised_product(draw: Draw, name: str) -> Iterator[Sample]:
    scale, bias = draw.scales(64, near=2e-4), draw.integers(-99999, 99999, 64)
    given: Arguments = {"x1": draw.codes(5, 1280), "x2": draw.codes(1280, 64), "scale": scale}
    given["output_dtype"] = torch.bfloat16
    dynamic = {"scale": scale.bfloat16(), "pertoken_scale": draw.scales(5)}
    yield Sample("dynamic", given | dynamic | {"bias": draw.bf16(64, scale=20)}, ("x2",))
    yield Sample("static", given | {"bias": bias}, ("x2",))
    static = {"scale": as_bits(scale), "bias": bias, "output_dtype": torch.float16}
    yield Sample("static float16", given | static)
    yield Sample("int32", given | {"output_dtype": torch.int32})
    offset = draw.integers(-20, 20, 64).float()
    yield Sample("to int8", given | {"output_dtype": torch.int8, "offset": offset})


@samples("npu::npu_quantize")
def _static_quantiser(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"input": draw.bf16(8, 64), "scales": draw.scales(64, near=50).bfloat16()}
    given |= {"zero_points": draw.bf16(64, scale=9), "dtype": torch.qint8, "div_mode": False}
    yield Sample("multiplied", given)
    divided = {"scales": draw.scales(8, near=0.02), "zero_points": draw.integers(99, 150, 8)}
    divided |= {"input": draw.normal(8, 64)}
    yield Sample("divided", divided | {"dtype": torch.quint8, "axis": 0})
    whole = {"input": draw.integers(-12, 12, 8, 64).float(), "scales": torch.ones(1)}
    yield Sample("int4", given | whole | {"zero_points": None, "dtype": torch.quint4x2})


@samples("npu::npu_dynamic_quant", "npu::npu_dynamic_block_quant")
def _dynamic_quantiser(draw: Draw, name: str) -> Iterator[Sample]:
    yield Sample("int8", {"x" if "block" in name else "input": draw.bf16(5, 512)})


@samples("npu::npu_convert_weight_to_int4pack")
def _int4(draw: Draw, name: str) -> Iterator[Sample]:
    yield Sample("int4", {"weight": draw.integers(-8, 8, 16, 64)})


@samples("npu::npu_trans_quant_param")
def _scale_bits(draw: Draw, name: str) -> Iterator[Sample]:
    yield Sample("scales", {"scale": draw.normal(16)})
    yield Sample("with offsets", {"scale": draw.scales(16), "offset": draw.normal(16) * 200})


@samples("npu::npu_top_k_top_p")
def _filter(draw: Draw, name: str) -> Iterator[Sample]:
    logits, k, p = draw.normal(4, 256) * 3, draw.integers(1, 30, 4), draw.scales(4, near=0.6)
    yield Sample("k", {"logits": logits, "k": k})
    yield Sample("p", {"logits": logits, "p": p})
    yield Sample("both", {"logits": logits, "k": k, "p": p})


@samples("npu::npu_prefetch")
def _prefetch(draw: Draw, name: str) -> Iterator[Sample]:
    yield Sample("a weight", {"input": draw.bf16(64, 64), "dependency": None, "max_size": 4096})


@samples("npu::npu_add_rms_norm_quant", "npu::npu_add_rms_norm_dynamic_quant")
def _sum_norm_and_quantise(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"x1": draw.bf16(5, 256), "x2": draw.bf16(5, 256), "gamma": draw.bf16(256)}
    given |= {"beta": draw.bf16(256), "epsilon": 0.5}
    first, second = draw.scales(2, 256, near=0.1).bfloat16()
    if "dynamic" in name:
        yield Sample("two results", given | {"smooth_scale1": first, "smooth_scale2": second})
        yield Sample("one result", given | {"output_mask": [True, False]})
    else:
        given |= {"scales1": first, "zero_points1": draw.bf16(256, scale=9)}
        yield Sample("two results", given | {"scales2": second})
        yield Sample("multiplied", given | {"scales1": first * 100, "div_mode": False})
