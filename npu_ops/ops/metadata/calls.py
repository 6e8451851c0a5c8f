"""The one call that serves build_decoder_info, build_attention_mask and rotary_inv_freq."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import INT32_MAX

DECODER_OPS = ("build_decoder_info", "build_attention_mask", "rotary_inv_freq")
MASK_TYPES = (
    "padding",
    "causal",
    "sliding_window",
    "bidirectional",
    "bidirectional_glm",
    "block_sparse",
)
PACKED_MASK_ROWS = 128


class DecoderInfo(NamedTuple):
    """A batch's metadata. B is the number of requests; a field is None unless it was asked for.

    Attributes:
        q_offsets: int32 [B + 1]: running sums of q_lens, from 0.
        kv_offsets: int32 [B + 1]: the same over kv_lens.
        packed_mask_row_offsets: int32 [B + 1]: the same over q_lens rounded up to 128.
        padding_offsets: int32 [tokens]: packed token i is row i + padding_offsets[i] of the padded
            batch, flattened to [B * max_q_len].
        encoder_padding_offsets: int32 [encoder tokens]: the same for kv_lens and max_encoder_len.
        padding_count: int32 [B]: max_q_len - q_lens.
        tokens_info: int32 [tokens, 2]: each token's request, and its place among its new tokens.
        mask: As from `build_attention_mask`.
        inv_freq: float32 [B, dim / 2]: as from `rotary_inv_freq`.
        bmm1_scale: float32 [2]: the scale of the logits, and the same times log2(e).
        bmm2_scale: float32 [1]: the scale of the attention output.
        tile_counter: uint32 [1]: zero.
    """

    q_offsets: Tensor | None = None
    kv_offsets: Tensor | None = None
    packed_mask_row_offsets: Tensor | None = None
    padding_offsets: Tensor | None = None
    encoder_padding_offsets: Tensor | None = None
    padding_count: Tensor | None = None
    tokens_info: Tensor | None = None
    mask: Tensor | None = None
    inv_freq: Tensor | None = None
    bmm1_scale: Tensor | None = None
    bmm2_scale: Tensor | None = None
    tile_counter: Tensor | None = None


class MaskRule(NamedTuple):
    kind: str
    over_kv_lens: bool  # whether the columns are kv_lens' keys, or else the queries themselves
    window: int = 1
    block_size: int = 1
    local_blocks: int = 0
    vertical_stride: int = 1
    head_step: int = 0


class RotaryRule(NamedTuple):
    dim: int
    base: float
    scaling: str
    scale: float
    positions: int  # the context that the model was trained on
    # YaRN and llama3 sort pairs of channels by their turns within that context.
    slow_turns: float
    fast_turns: float
    truncate: bool


class DecoderCall(NamedTuple):
    """The outputs are contiguous, and the inputs that they need are present."""

    out: DecoderInfo  # its mask is [B, heads, rows, columns]
    device: torch.device
    q_lens: Tensor | None = None
    kv_lens: Tensor | None = None
    max_q_len: int | None = None
    max_encoder_len: int | None = None
    mask: MaskRule | None = None
    rotary: RotaryRule | None = None
    inv_freq_cache: Tensor | None = None
    dequant_qkv: Tensor | None = None
    quant_o: Tensor | None = None
    bmm1: float | None = None

    @property
    def longest_q(self) -> int:
        return INT32_MAX if self.max_q_len is None else self.max_q_len

    @property
    def longest_kv(self) -> int:
        longest = INT32_MAX if self.max_encoder_len is None else self.max_encoder_len
        if self.mask is not None and self.mask.over_kv_lens and self.out.mask is not None:
            return min(longest, self.out.mask.shape[-1])
        return longest

    def check_values(self) -> None:
        out = self.out
        if (q_lens := self.q_lens) is not None:
            checks.check_lengths("q_lens", q_lens, self.longest_q)
            _check_sum("q_lens", q_lens, out.q_offsets)
            packed_rows = -(-q_lens.long() // PACKED_MASK_ROWS) * PACKED_MASK_ROWS
            _check_sum("q_lens, each rounded up to 128", packed_rows, out.packed_mask_row_offsets)
            _check_tokens("num_tokens", "q_lens", q_lens, out.padding_offsets)
            _check_tokens("num_tokens", "q_lens", q_lens, out.tokens_info)
        if (kv_lens := self.kv_lens) is not None:
            checks.check_lengths("kv_lens", kv_lens, self.longest_kv)
            _check_sum("kv_lens", kv_lens, out.kv_offsets)
            _check_tokens("num_encoder_tokens", "kv_lens", kv_lens, out.encoder_padding_offsets)


def _check_sum(name: str, lengths: Tensor, offsets: Tensor | None) -> None:
    if offsets is not None and (total := int(lengths.sum())) > INT32_MAX:
        checks.refuse(name, f"a sum that fits int32 (at most {INT32_MAX})", total)


def _check_tokens(name: str, source: str, lengths: Tensor, per_token: Tensor | None) -> None:
    if per_token is not None and (total := int(lengths.sum())) != len(per_token):
        checks.refuse(name, f"{total}, the sum of {source}", len(per_token))
