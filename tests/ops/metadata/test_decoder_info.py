import random

import pytest
import torch

from npu_ops import AttentionScales, DecoderInfo, MaskConfig, RotaryConfig, build_decoder_info

from support.oracles import metadata as oracle

pytestmark = pytest.mark.usefixtures("cpu_backend_on_best_isa")

EVERYTHING = {
    "max_q_len": 4,
    "max_encoder_len": 6,
    "mask": MaskConfig(),
    "rotary": RotaryConfig(8, scaling="dynamic", scale=2, max_positions=4),
    "attention_scales": AttentionScales(torch.tensor([0.5]), torch.tensor([4.0]), 0.125),
}


def listed(info):
    return {name: each.tolist() for name, each in info._asdict().items() if each is not None}


def test_worked_example():
    info = build_decoder_info([2, 0, 3], [5, 1, 3], max_q_len=4, max_encoder_len=6)
    assert listed(info) == {
        "q_offsets": [0, 2, 2, 5],
        "kv_offsets": [0, 5, 6, 9],
        "packed_mask_row_offsets": [0, 128, 128, 256],
        "padding_offsets": [0, 0, 6, 6, 6],
        "encoder_padding_offsets": [0, 0, 0, 0, 0, 1, 6, 6, 6],
        "padding_count": [2, 4, 1],
        "tokens_info": [[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]],
    }
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in info[:7])


def test_worked_example_of_the_scales():
    info = build_decoder_info([1], attention_scales=EVERYTHING["attention_scales"])
    assert torch.equal(info.bmm1_scale, torch.tensor([0.03125, 0.04508422]))
    assert torch.equal(info.bmm2_scale, torch.tensor([2.0]))
    assert (info.tile_counter.tolist(), info.tile_counter.dtype) == ([0], torch.uint32)


def test_scales_are_float32_products_in_order():
    for dequant, quant, bmm1 in torch.rand(50, 3, generator=torch.Generator().manual_seed(0)):
        scales = AttentionScales(dequant, quant.requires_grad_(), float(bmm1))
        info = build_decoder_info([1], attention_scales=scales)
        first = (dequant.numpy() * dequant.numpy()) * bmm1.numpy()
        assert info.bmm1_scale.tolist() == [first, first * first.dtype.type(1.4426950408889634)]
        assert info.bmm2_scale.item() == (quant * dequant).item()
        assert not info.bmm2_scale.requires_grad


@pytest.mark.parametrize("seed", range(40))
def test_random_batches(seed):
    rng = random.Random(seed)
    padded, requests = rng.choice([0, 1, 5, 129, 300]), rng.choice([0, 1, 2, 17])
    q_lens, kv_lens = (
        [rng.choice([0, most, rng.randint(0, most)]) for _ in range(requests)]
        for most in (padded, padded + 7)
    )
    both = torch.tensor([q_lens, kv_lens], dtype=rng.choice([torch.int32, torch.int64]))
    strided = both.T.contiguous().T
    info = build_decoder_info(*strided, max_q_len=padded, max_encoder_len=padded + 7)
    assert listed(info) == {
        "q_offsets": oracle.offsets(q_lens),
        "kv_offsets": oracle.offsets(kv_lens),
        "packed_mask_row_offsets": oracle.offsets((n + 127) // 128 * 128 for n in q_lens),
        "padding_offsets": oracle.padding_offsets(q_lens, padded),
        "encoder_padding_offsets": oracle.padding_offsets(kv_lens, padded + 7),
        "padding_count": [padded - n for n in q_lens],
        "tokens_info": oracle.tokens_info(q_lens),
    }


def test_an_empty_batch():
    info = build_decoder_info([], [], **EVERYTHING)
    assert [each.tolist() for each in info[:3]] == [[0]] * 3
    assert [each.shape for each in info[3:9]] == [(0,), (0,), (0,), (0, 2), (0, 4, 4), (0, 4)]


def test_fixed_lengths():
    expected = listed(build_decoder_info([4, 4], [5, 6], **EVERYTHING))
    assert listed(build_decoder_info(None, [5, 6], **EVERYTHING)) == expected
    assert build_decoder_info(None, max_q_len=3, batch_size=2).q_offsets.tolist() == [0, 3, 6]


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        ({}, ""),
        ({"kv_lens": [3]}, "kv_offsets"),
        ({"max_q_len": 2}, "padding_offsets padding_count tokens_info"),
        ({"num_tokens": 2}, "tokens_info"),
        ({"kv_lens": [3], "max_encoder_len": 3}, "kv_offsets encoder_padding_offsets"),
        ({"mask": MaskConfig()}, "mask"),
        ({"attention_scales": AttentionScales(torch.ones(1), bmm1=1)}, "bmm1_scale tile_counter"),
    ],
)
def test_only_what_is_asked_for(arguments, fields):
    expected = {"q_offsets", "packed_mask_row_offsets", *fields.split()}
    assert set(listed(build_decoder_info([2], **arguments))) == expected


@pytest.mark.parametrize("name", DecoderInfo._fields)
def test_each_output_alone(name):
    expected = listed(build_decoder_info([2, 0, 3], [5, 1, 3], **EVERYTHING))[name]
    alone = build_decoder_info([2, 0, 3], [5, 1, 3], **EVERYTHING, outputs=[name.upper()])
    assert listed(alone) == {name: expected}


def test_buffers_are_reused_as_the_batch_changes():
    buffers = build_decoder_info([4] * 5, [6] * 5, **EVERYTHING)
    for lengths in [([2, 0, 3], [5, 1, 3]), ([3, 0, 2], [1, 3, 5]), ([1], [6]), ([], [])]:
        for buffer in buffers:
            buffer.view(torch.uint8).fill_(1)
        info = build_decoder_info(*lengths, **EVERYTHING, out=buffers)
        assert listed(info) == listed(build_decoder_info(*lengths, **EVERYTHING))
        for result, buffer in zip(info, buffers, strict=True):
            assert result.untyped_storage().data_ptr() == buffer.data_ptr()
            assert (buffer[len(result) :].view(torch.uint8) == 1).all()


def test_a_buffer_asks_for_its_field_and_the_rest_are_new():
    strided = torch.zeros(2, 8, dtype=torch.int32).T
    info = build_decoder_info([1, 2], out=DecoderInfo(tokens_info=strided))
    assert info.q_offsets.tolist() == [0, 1, 3]
    assert info.tokens_info.tolist() == strided[:3].tolist() == [[0, 0], [1, 0], [1, 1]]


def test_inputs_and_buffers_in_one_workspace():
    for _ in range(2):
        workspace = torch.tensor([2, 0, 3, 9, 9, 9, 9, 9], dtype=torch.int32)
        out = DecoderInfo(q_offsets=workspace[:4], packed_mask_row_offsets=workspace[4:])
        build_decoder_info(workspace[:3], out=out)
        assert workspace.tolist() == [0, 2, 2, 5, 0, 128, 128, 256]


def test_one_tensor_for_both_lengths_and_then_two():
    first, second = torch.tensor([1, 2]), torch.tensor([3, 4])
    for kv_lens in (first, first, second, first):
        assert build_decoder_info(first, kv_lens).kv_offsets.tolist() == oracle.offsets(
            kv_lens.tolist()
        )


def test_the_largest_sum():
    info = build_decoder_info([2**31 - 2, 1], outputs=["q_offsets"])
    assert info.q_offsets.tolist() == [0, 2**31 - 2, 2**31 - 1]
