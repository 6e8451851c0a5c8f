from functools import lru_cache

import torch

from npu_ops.backends.cpu.extension import Launched, launch
from npu_ops.backends.reference.metadata.rotary import fixed_frequencies
from npu_ops.ops.metadata.calls import MASK_TYPES, DecoderCall, MaskRule, RotaryRule


@lru_cache(maxsize=16)
def _table(rule: RotaryRule) -> tuple[float, ...]:
    return tuple(fixed_frequencies(rule, torch.device("cpu")).tolist())


def run(call: DecoderCall) -> Launched:
    inputs = call.q_lens, call.kv_lens, call.inv_freq_cache, call.dequant_qkv, call.quant_o
    lengths = call.longest_q, call.longest_kv, call.max_encoder_len or 0
    mask, rotary = call.mask or MaskRule("padding", False), call.rotary
    stretch = (
        (rotary.positions, rotary.scale) if rotary and rotary.scaling == "dynamic" else (0, 0.0)
    )
    table = _table(rotary) if rotary and call.inv_freq_cache is None else ()
    bmm1 = 0.0 if call.bmm1 is None else call.bmm1
    options = *lengths, MASK_TYPES.index(mask.kind), *mask[1:], *stretch, bmm1, *table
    return launch("decoder_info", call, (*inputs, *call.out), options)
