"""Norms, rotations, linear layers, quantisers and the sampler, against float64 oracles."""

import struct

import torch
from operator_calls import (
    call,
    close,
    close_codes,
    close_dynamic,
    for_each,
    from_bits,
    norm,
    runs,
    turned,
    turned_pairs,
)

BF16 = torch.bfloat16


def test_rms_norm():
    for _, a, _, (y, rstd) in runs("npu::npu_rms_norm"):
        epsilon = a.get("epsilon", 1e-6)
        close(y, norm(a.input, a.gamma, epsilon), a.input.dtype)
        assert rstd.shape == (len(a.input), *[1] * a.gamma.ndim)
        close(y, a.input.double() * rstd * a.gamma, a.input.dtype)


@for_each("npu::npu_add_rms_norm", "_C_ascend::npu_add_rms_norm_bias")
def test_add_rms_norm(name):
    for _, a, _, (y, rstd, total) in runs(name):
        expected = a.x1.double() + a.x2
        close(total, expected, BF16)
        close(y, norm(expected, a.gamma, a.get("epsilon", 1e-6)) + a.get("beta", 0), BF16)
        close(rstd, 1 / (expected.square().mean(1, True) + a.get("epsilon", 0)).sqrt(), torch.float)


def test_rotary_mul():
    for label, a, _, y in runs("npu::npu_rotary_mul"):
        x = a.input.double()
        if label == "half":
            expected = turned(x[..., :32], x[..., 32:], a.r1, a.r2)
        else:
            fellow = [c ^ 1 if label == "interleave" else c - 3 for c in range(64)]
            sign = torch.tensor([-1, 1] * 32) if label == "interleave" else 1
            expected = x * a.r1 + sign * x[..., fellow] * a.r2
        close(y, expected, BF16)


def test_interleave_rope():
    for _, a, _, y in runs("npu::npu_interleave_rope"):
        close(y, turned_pairs(a.x, a.cos, a.sin), BF16)


@for_each("_C_ascend::batch_matmul_transpose", "npu::batch_matmul_transpose")
def test_batch_matmul_transpose(name):
    for _, a, after, _ in runs(name):
        expected = torch.einsum("tnk,nkv->tnv", a.tensor_a.double(), a.tensor_b.double())
        close(after.tensor_c, expected, BF16)


def test_transpose_batchmatmul():
    for label, a, _, y in runs("npu::npu_transpose_batchmatmul"):
        axes = "bmk" if label == "heads first" else "mbk"
        expected = torch.einsum(f"{axes},bkn->mbn", a.input.double(), a.weight.double())
        if label == "to int8":
            close_codes(y, expected.reshape(5, 1, -1) * from_bits(a.scale))
        elif label == "split":
            close(y, torch.stack([expected[:, :2].flatten(1), expected[:, 2:].flatten(1)]), BF16)
        else:
            close(y, expected, BF16)


def test_matmul_add():
    for _, a, after, _ in runs("atb::_npu_matmul_add_fp32"):
        expected = a.C + torch.einsum("km,kn->mn", a.x.double(), a.weight.double())
        close(after.C, expected, torch.float32, 1e-5)


def test_quant_matmul():
    for label, a, _, y in runs("npu::npu_quant_matmul"):
        sums = a.x1.long() @ a.x2.long()
        if label == "int32":
            assert torch.equal(y, sums.int())
        elif label == "to int8":
            close_codes(y, sums * a.scale.double() + a.offset)
        elif label == "dynamic":
            close(y, sums * torch.outer(a.pertoken_scale, a.scale.float()) + a.bias, BF16)
        else:
            close(y, (sums + a.bias) * from_bits(a.scale), a.output_dtype)


def test_int8_sums_are_exact_past_float32s_24_bits():
    x1, x2 = torch.full((2, 1, 4099), 127).char(), torch.full((4099, 3), 127).char()
    y = call("npu::npu_quant_matmul", x1=x1, x2=x2, scale=torch.ones(1), output_dtype=3)
    assert y.tolist() == [[[127 * 127 * 4099] * 3]] * 2


def test_a_packed_scale_carries_its_offset_to_the_product():
    given = {"scale": torch.tensor([0.5, 2.0]), "offset": torch.tensor([-7.0, 100.0])}
    scale = call("npu::npu_trans_quant_param", given)
    x1, x2 = torch.tensor([[2, 3]]).char(), torch.tensor([[4, 1], [2, 1]]).char()
    assert call("npu::npu_quant_matmul", x1=x1, x2=x2, scale=scale).tolist() == [[0, 110]]


def test_trans_quant_param():
    for _, a, _, y in runs("npu::npu_trans_quant_param"):
        for word, scale, offset in zip(y.tolist(), a.scale, a.get("offset", [0] * 16), strict=True):
            [bits] = struct.unpack("I", struct.pack("f", scale))
            offset = min(max(round(float(offset)), -256), 255) % 512
            assert f"{word:047b}" == f"1{offset:09b}00000{bits >> 13:019b}" + "0" * 13


def nibbles(words):
    digits = [
        [int(x, 16) for x in f"{word % 2**32:08x}"[::-1]] for word in words.flatten().tolist()
    ]
    return (torch.tensor(digits).view(len(words), -1) + 8) % 16 - 8


def test_quantize():
    for label, a, _, y in runs("npu::npu_quantize"):
        if label == "multiplied":
            close_codes(y, a.input.double() * a.scales + a.zero_points)
        elif label == "divided":
            expected = (a.input.T / a.scales + a.zero_points).T.round().clamp(0, 255)
            assert torch.equal(y, expected.byte())
        else:
            assert torch.equal(nibbles(y), a.input.clamp(-8, 7).long())


def test_int4pack():
    for _, a, _, y in runs("npu::npu_convert_weight_to_int4pack"):
        assert torch.equal(nibbles(y), a.weight.long())


def test_dynamic_quantisers():
    for _, a, _, (codes, scales) in runs("npu::npu_dynamic_quant"):
        close_dynamic(codes, scales, a.input.double())
    for _, a, _, (codes, scales) in runs("npu::npu_dynamic_block_quant"):
        close_dynamic(codes.view(5, 4, 128), scales, a.x.double().view(5, 4, 128))


def test_top_k_top_p():
    for _, a, _, y in runs("npu::npu_top_k_top_p"):
        for row, logits in enumerate(a.logits):
            best = logits.topk(256 if a.k is None else a.k[row]).indices
            if a.p is not None:  # the fewest that reach p
                short = (logits[best].double().softmax(0).cumsum(0) < a.p[row]).sum()
                best = best[: short + 1]
            expected = torch.full_like(logits, -torch.inf).index_copy(0, best, logits[best])
            assert torch.equal(y[row], expected)


def test_top_k_keeps_ties_and_top_p_keeps_one():
    logits = torch.tensor([[1.0, 3.0, 1.0, 0.0]])
    y = call("npu::npu_top_k_top_p", logits=logits, k=torch.tensor([2]).int())
    assert y.isfinite().tolist() == [[True, True, True, False]]
    y = call("npu::npu_top_k_top_p", logits=logits, p=torch.zeros(1))
    assert y.isfinite().tolist() == [[False, True, False, False]]


def test_add_rms_norm_quant():
    for label, a, _, (first, second, total) in runs("npu::npu_add_rms_norm_quant"):
        assert torch.equal(total, a.x1 + a.x2)
        y, power = norm(total, a.gamma, 0.5) + a.beta, 1 if label == "multiplied" else -1
        close_codes(first, y * a.scales1.double() ** power + a.zero_points1)
        if a.scales2 is not None:
            close_codes(second, y / a.scales2)
        else:
            close_codes(call("npu::npu_add_rms_norm_quant", vars(a), "A5")[1], y)


def test_add_rms_norm_dynamic_quant():
    for _, a, _, (first, second, total, *scales) in runs("npu::npu_add_rms_norm_dynamic_quant"):
        assert torch.equal(total, a.x1 + a.x2)
        y = norm(total, a.gamma, 0.5) + a.beta
        close_dynamic(first, scales[0], y * a.get("smooth_scale1", 1))
        if a.smooth_scale2 is not None:
            close_dynamic(second, scales[1], y * a.smooth_scale2)
