"""Launches the one C++ kernel that writes all of a batch's metadata."""

from functools import lru_cache

import torch

from npu_ops.backends.cpu.extension import fields, launch
from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.metadata.rotary import fixed_frequencies
from npu_ops.ops.metadata.calls import DECODER_OPS, DecoderCall, MaskRule, RotaryRule


@lru_cache(maxsize=16)
def _table(rule: RotaryRule) -> tuple[float, ...]:
    return tuple(fixed_frequencies(rule, torch.device("cpu")).tolist())


@kernel(*DECODER_OPS)
def run(call: DecoderCall) -> object:
    rotary = call.rotary
    return launch(
        "decoder_info",
        call,
        **call.out._asdict(),
        **fields(call, "q_lens kv_lens longest_q longest_kv inv_freq_cache dequant_qkv quant_o"),
        **(call.mask or MaskRule("padding", False))._asdict(),
        max_encoder_len=call.max_encoder_len or 0,
        positions=rotary.positions if rotary and rotary.scaling == "dynamic" else 0,
        scale=rotary.scale if rotary else 0.0,
        frequencies=_table(rotary) if rotary and call.inv_freq_cache is None else (),
        bmm1=0.0 if call.bmm1 is None else call.bmm1,
    )
