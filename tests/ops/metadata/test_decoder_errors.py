import pytest
import torch

from npu_ops import (
    AttentionScales,
    BlockSparse,
    DecoderInfo,
    MaskConfig,
    RotaryConfig,
    build_attention_mask,
    build_decoder_info,
    rotary_inv_freq,
)

from support.errors import refused

pytestmark = pytest.mark.usefixtures("cpu_backend_on_best_isa")

BIG = 2**30
ONE = torch.ones(1)
INTS = torch.zeros(8, dtype=torch.int32)


@pytest.mark.parametrize("op", [build_decoder_info, build_attention_mask])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q_lens": [5, 1], "max_q_len": 4}, "q_lens[0]: ...0 to 4, got 5"),
        ({"q_lens": [-1, 2], "max_q_len": 4}, "q_lens[0]: ...got -1"),
        ({"q_lens": [-3]}, "q_lens[0]: ...got -3"),
        ({"q_lens": [1, 2**40]}, f"q_lens[1]: ...got {2**40}"),
        ({"q_lens": [BIG], "max_q_len": 4}, f"q_lens[0]: ...got {BIG}"),
        ({"q_lens": [1], "kv_lens": [-1]}, "kv_lens[0]: ...got -1"),
        ({"q_lens": [1], "kv_lens": [1, 1]}, "kv_lens: expected shape [1], got [2]"),
        ({"q_lens": [[1]], "max_q_len": 1}, "q_lens: expected 1 dimensions"),
        ({"q_lens": 1}, "q_lens: expected 1 dimensions"),
        ({"q_lens": [1.0], "max_q_len": 1}, "q_lens: expected dtype"),
        ({"q_lens": "1"}, "q_lens: expected a tensor or"),
        ({"q_lens": [1], "max_q_len": -1}, "max_q_len: ...got -1"),
        ({"q_lens": [1], "max_q_len": 2**70}, "max_q_len: expected 0 to"),
        ({"q_lens": [1], "batch_size": 2}, "batch_size: expected 1"),
        ({"q_lens": None, "batch_size": 2}, "max_q_len: ...got None"),
        ({"q_lens": None, "max_q_len": 2}, "batch_size: ...got None"),
        ({"q_lens": None, "max_q_len": 2, "batch_size": BIG}, "batch_size: expected 0 to"),
    ],
)
def test_bad_lengths(op, arguments, message):
    with refused(message):
        op(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q_lens": [BIG, BIG]}, "q_lens: expected a sum that fits int32"),
        ({"q_lens": [BIG, BIG], "max_q_len": BIG}, "q_lens: expected a sum that fits int32"),
        ({"q_lens": [2**31 - 1]}, "rounded up to 128: expected a sum that fits int32"),
        ({"kv_lens": [BIG, BIG]}, "kv_lens: expected a sum that fits int32"),
        ({"max_q_len": BIG}, "B * max_q_len"),
        ({"kv_lens": [1, 1], "max_encoder_len": BIG}, "B * max_encoder_len"),
        ({"kv_lens": [1, 4], "max_encoder_len": 3}, "kv_lens[1]: ...0 to 3, got 4"),
        ({"kv_lens": [1, 4], "mask": MaskConfig(max_kv_len=3)}, "kv_lens[1]: ...0 to 3, got 4"),
        ({"num_tokens": 2}, "num_tokens: expected 3, the sum of q_lens, got 2"),
        ({"num_tokens": 4, "outputs": ["padding_offsets"]}, "num_tokens: expected 3"),
        ({"kv_lens": [1, 1], "num_encoder_tokens": 3}, "num_encoder_tokens: expected 2"),
        ({"max_encoder_len": 3}, "kv_lens: ...encoder_padding_offsets is asked for"),
        ({"rotary": RotaryConfig(8)}, "kv_lens: ...inv_freq is asked for"),
        ({"mask": MaskConfig(max_kv_len=3)}, "kv_lens: ...max_kv_len"),
        ({"outputs": ["kv_offsets"]}, "kv_lens: ...got None"),
        ({"outputs": ["mask"]}, "mask: expected a MaskConfig"),
        ({"outputs": ["inv_freq"], "kv_lens": [1, 1]}, "rotary: ...got None"),
        ({"outputs": ["bmm1_scale"]}, "dequant_qkv: ...got None"),
        ({"outputs": ["bmm1_scale"], "attention_scales": AttentionScales(ONE)}, "bmm1: "),
        ({"outputs": ["bmm2_scale"], "attention_scales": AttentionScales(ONE)}, "quant_o: "),
        ({"attention_scales": AttentionScales(torch.ones(2))}, "dequant_qkv: expected shape [1]"),
        ({"attention_scales": AttentionScales(ONE, ONE.half())}, "quant_o: expected dtype"),
        ({"outputs": "mask"}, "outputs: expected a list"),
        ({"outputs": ["offsets"]}, "outputs: expected one of"),
        ({"mask": "causal"}, "mask: expected a MaskConfig, got str"),
        ({"rotary": 64}, "rotary: expected a RotaryConfig, got int"),
        ({"out": INTS}, "out: expected a DecoderInfo"),
        ({"out": DecoderInfo([0, 0, 0])}, "out.q_offsets: expected a tensor"),
        ({"out": DecoderInfo(INTS[:2])}, "out.q_offsets: expected shape [3], got [2]"),
        ({"out": DecoderInfo(INTS.long())}, "out.q_offsets: expected dtype"),
        (
            {"out": DecoderInfo(INTS, None, INTS[2:])},
            "memory of its own, got part of out.q_offsets",
        ),
    ],
)
def test_bad_decoder_info(arguments, message):
    with refused(message):
        build_decoder_info(**{"q_lens": [1, 2]} | arguments)


def test_a_refused_call_writes_no_buffer():
    out = DecoderInfo(q_offsets=INTS[:3].clone(), tile_counter=torch.ones(1, dtype=torch.uint32))
    q_lens, kv_lens = torch.tensor([1, 2]), torch.tensor([3, 4])
    for outputs in (None, []):
        build_decoder_info(q_lens, kv_lens, out=out, outputs=outputs)
        out.q_offsets.fill_(7)
        with refused("kv_lens[0]"):
            build_decoder_info(q_lens, -kv_lens, out=out, outputs=outputs)
        assert out.q_offsets.tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask_type": "custom"}, "mask_type: expected one of"),
        ({"mask_type": "sliding_window"}, "window: ...got None"),
        ({"mask_type": "sliding_window", "window": 0}, "window: expected 1 to"),
        ({"window": 2}, "mask_type: expected sliding_window, since window is given"),
        ({"mask_type": "block_sparse"}, "block_sparse: ...got None"),
        ({"mask_type": "block_sparse", "block_sparse": 2}, "block_sparse: expected a BlockSparse"),
        ({"mask_type": "bidirectional", "kv_lens": [2]}, "mask_type: ...kv_lens"),
        ({"mask_type": "bidirectional_glm", "kv_lens": [2]}, "mask_type: ...kv_lens"),
        ({"max_kv_len": 2}, "kv_lens: ...got None"),
        ({"kv_lens": [3], "max_kv_len": 2}, "kv_lens[0]: ...0 to 2, got 3"),
        ({"dtype": torch.complex64}, "dtype: expected dtype"),
        ({"max_q_len": BIG}, "the mask's number of elements"),
        ({"out": torch.zeros(1, 2, 2)}, "out: expected dtype torch.bool"),
    ],
)
def test_bad_masks(arguments, message):
    with refused(message):
        build_attention_mask([2], **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 7}, "dim: expected an even number"),
        ({"dim": -2}, "dim: "),
        ({"kv_lens": None}, "kv_lens: expected a tensor"),
        ({"kv_lens": [-1]}, "kv_lens[0]: "),
        ({"base": 0}, "base: expected a finite number above 0"),
        ({"base": float("nan")}, "base: "),
        ({"scale": 2}, "scale: expected 1, since scaling is none"),
        ({"scaling": "linear", "scale": 0}, "scale: "),
        ({"scaling": "linear", "scale": 2, "factor": 3}, "factor: "),
        ({"scaling": "dynamic"}, "max_positions: ...got None"),
        ({"scaling": "dynamic", "max_positions": 0}, "max_positions: ...got 0"),
        ({"scaling": "long"}, "cache: ...got None"),
        ({"scaling": "long", "cache": torch.ones(8)}, "cache: expected shape [4]"),
        ({"scaling": "yarn"}, "original_max_position_embeddings: ...got None"),
        ({"scaling": "yarn", "max_positions": 9, "base": 1}, "base: ...above 1"),
        ({"scaling": "yarn", "max_positions": 9, "beta_fast": 0.5}, "beta_fast: "),
        ({"scaling": "llama3", "max_positions": 9, "high_freq_factor": 1}, "high_freq_factor: "),
        ({"mscale": "1"}, "mscale: expected a number"),
        ({"theta": 1e4}, "got 'theta'"),
    ],
)
def test_bad_rotary(arguments, message):
    with refused(message):
        rotary_inv_freq(**{"kv_lens": [1], "dim": 8} | arguments)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (BlockSparse, (0, True, 1, 1), "block_size: "),
        (BlockSparse, (1, True, -1, 1), "num_local_blocks: "),
        (BlockSparse, (1, True, 1, 0), "vertical_stride: "),
        (BlockSparse, (1, True, 1, 1, 0), "num_heads: "),
        (MaskConfig, ("sliding_window",), "window: "),
        (AttentionScales, (None, ONE), "dequant_qkv: expected a tensor"),
        (RotaryConfig, (3,), "dim: "),
    ],
)
def test_configurations_are_checked_when_made(kind, arguments, message):
    with refused(message):
        kind(*arguments)
