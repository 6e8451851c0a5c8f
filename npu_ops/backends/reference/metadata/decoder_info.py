"""Decoder metadata. Every size comes from an output's shape, so nothing waits for a device."""

import math

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.metadata import mask, rotary
from npu_ops.ops.metadata.calls import DECODER_OPS, PACKED_MASK_ROWS, DecoderCall


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def owners(lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return each packed token's request, and the offset at which that request starts."""
    offsets = offsets_of(lengths)
    token = torch.arange(tokens, device=lengths.device)
    request = torch.searchsorted(offsets[1:-1], token, right=True)
    return request, offsets[request]


def padding_offsets(lengths: Tensor, tokens: int, padded_len: int) -> Tensor:
    request, start = owners(lengths, tokens)
    return request * padded_len - start


def tokens_info(lengths: Tensor, tokens: int) -> Tensor:
    request, start = owners(lengths, tokens)
    return torch.stack([request, torch.arange(tokens, device=lengths.device) - start], 1)


@kernel(*DECODER_OPS)
def run(call: DecoderCall) -> None:
    out = call.out
    q_lens = None if call.q_lens is None else call.q_lens.long().clamp(0, call.longest_q)
    kv_lens = None if call.kv_lens is None else call.kv_lens.long().clamp(0, call.longest_kv)

    if q_lens is not None:
        if out.q_offsets is not None:
            out.q_offsets.copy_(offsets_of(q_lens))
        if out.packed_mask_row_offsets is not None:
            rows = -(-q_lens // PACKED_MASK_ROWS) * PACKED_MASK_ROWS
            out.packed_mask_row_offsets.copy_(offsets_of(rows))
        if (padding := out.padding_offsets) is not None:
            padding.copy_(padding_offsets(q_lens, len(padding), call.longest_q))
        if out.padding_count is not None:
            out.padding_count.copy_(call.longest_q - q_lens)
        if out.tokens_info is not None:
            out.tokens_info.copy_(tokens_info(q_lens, len(out.tokens_info)))
        if out.mask is not None and call.mask is not None:
            keys = kv_lens if call.mask.over_kv_lens and kv_lens is not None else q_lens
            out.mask.copy_(mask.allowed(call.mask, q_lens, keys, out.mask.shape))

    if kv_lens is not None:
        if out.kv_offsets is not None:
            out.kv_offsets.copy_(offsets_of(kv_lens))
        if (padding := out.encoder_padding_offsets) is not None:
            padding.copy_(padding_offsets(kv_lens, len(padding), call.max_encoder_len or 0))
        if out.inv_freq is not None and call.rotary is not None:
            out.inv_freq.copy_(rotary.inv_freq(call.rotary, kv_lens, call.inv_freq_cache))

    if (dequant := call.dequant_qkv) is not None:
        if out.bmm1_scale is not None and call.bmm1 is not None:
            scale = dequant * dequant * call.bmm1
            out.bmm1_scale.copy_(torch.cat([scale, scale * math.log2(math.e)]))
        if out.bmm2_scale is not None and call.quant_o is not None:
            out.bmm2_scale.copy_(call.quant_o * dequant)
    if out.tile_counter is not None:
        out.tile_counter.view(torch.int32).zero_()  # few devices have kernels for uint32
