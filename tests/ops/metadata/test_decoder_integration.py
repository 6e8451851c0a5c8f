"""The decoder ops under torch's tools, and on a device."""

import pytest
import torch

from npu_ops import (
    AttentionScales,
    BlockSparse,
    DecoderInfo,
    MaskConfig,
    ParametersInvalid,
    RotaryConfig,
    build_attention_mask,
    build_decoder_info,
    dispatch,
    pack_tokens,
    rotary_inv_freq,
    unpack_tokens,
)
from npu_ops._core import op as registration

BATCHES = [([2, 0, 3], [5, 1, 3]), ([4, 1], [6, 2]), ([1, 1, 1, 2], [1, 2, 3, 4])]


def step(q_lens, kv_lens, tokens, encoder_tokens, out=None):
    scale = torch.full((1,), 0.5, device=q_lens.device)
    info = build_decoder_info(
        q_lens,
        kv_lens,
        max_q_len=4,
        max_encoder_len=6,
        num_tokens=tokens,
        num_encoder_tokens=encoder_tokens,
        mask=MaskConfig("block_sparse", max_kv_len=6, block_sparse=BlockSparse(2, False, 1, 2, 2)),
        rotary=RotaryConfig(8, scaling="dynamic", scale=2, max_positions=4),
        attention_scales=AttentionScales(scale, scale, 0.125),
        out=out,
    )
    mask = build_attention_mask(q_lens, max_q_len=4, dtype=torch.float16)
    packed = pack_tokens(mask, info.padding_offsets)
    yarn = rotary_inv_freq(kv_lens, 8, scaling="yarn", factor=4, max_positions=64)
    return *info, unpack_tokens(packed, info.padding_offsets, len(q_lens), 4), yarn


def arguments_of(batch):
    return *map(torch.tensor, batch), *map(sum, batch)


def assert_same(actual, expected):
    assert [each.tolist() for each in actual] == [each.tolist() for each in expected]


@pytest.mark.parametrize("counts_given", [True, False])
@pytest.mark.full
def test_compile_as_the_batch_changes(counts_given):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for batch in BATCHES:
        arguments = arguments_of(batch)
        given = arguments if counts_given else (*arguments[:2], None, None)
        assert_same(compiled(*given), step(*arguments))


def test_compile_works_out_a_maximum():
    compiled = torch.compile(build_attention_mask, fullgraph=True, backend="aot_eager")
    for batch in BATCHES:
        lengths = arguments_of(batch)[:2]
        assert torch.equal(compiled(*lengths), build_attention_mask(*lengths))


def test_compile_fills_buffers_and_checks_values():
    torch.compiler.reset()
    out = DecoderInfo(*step(*arguments_of(([4] * 5, [6] * 5)))[:9])
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    arguments = arguments_of(BATCHES[0])
    with torch.inference_mode():
        assert_same(compiled(*arguments, out), step(*arguments))
        assert out.q_offsets.tolist() == [0, 2, 2, 5, 16, 20]
        with pytest.raises(ParametersInvalid, match="q_lens"):
            compiled(-arguments[0], *arguments[1:], out)


def test_the_reference_never_reads_a_device_tensor(monkeypatch):
    """Meta tensors have no values, so any read would raise."""
    ran = []

    def run_on_meta(declared, call, args):
        ran.append(declared.name)
        return registration.run_kernel(declared, call, args)

    monkeypatch.setattr(registration, "skip_kernel", run_on_meta)
    q_lens, kv_lens, *counts = arguments = arguments_of(BATCHES[0])
    results = step(q_lens.to("meta"), kv_lens.to("meta"), *counts)
    assert len(ran) == 3
    kinds = [[(x.shape, x.dtype) for x in each] for each in (results, step(*arguments))]
    assert kinds[0] == kinds[1]
    assert build_decoder_info(None, kv_lens.to("meta"), max_q_len=2).tokens_info.is_meta


@pytest.mark.parametrize(
    ("op", "options", "name"),
    [
        (build_attention_mask, {}, "max_q_len"),
        (build_attention_mask, {"max_q_len": 2}, "max_kv_len"),
        (build_decoder_info, {"max_q_len": 2}, "num_tokens"),
        (build_decoder_info, {"max_encoder_len": 2}, "num_encoder_tokens"),
    ],
)
def test_sizes_must_be_given_on_a_device(op, options, name):
    lengths = torch.ones(2, dtype=torch.int32, device="meta")
    with pytest.raises(ParametersInvalid, match=f"{name}: expected a size, since reading"):
        op(lengths, lengths, **options)


def test_unchecked_lengths_are_clamped(monkeypatch):
    monkeypatch.setattr(dispatch, "checks_values_on", lambda device_type: False)
    monkeypatch.setenv("NPU_OPS_BACKEND", "reference")
    clamped = step(*arguments_of(([4, 0], [0, 6])))
    assert_same(step(torch.tensor([99, -5]), torch.tensor([-1, 7]), 4, 6), clamped)
    assert step(*arguments_of(([1, 0], [0, 6]))[:2], 8, 9)[6][:, 0].max() == 1
