import torch

from npu_ops.backends.cpu.extension import Launched, launch
from npu_ops.ops.kv_cache.calls import AttendCall, DecodeCall, EncodeCall

# In the order of Codec in csrc/isa/attention.h.
_CODECS = (torch.float32, torch.float16, torch.bfloat16, "int8", "tq3", "tq4")


def encode(call: EncodeCall) -> Launched:
    return launch("encode_rows", call, (call.values, call.rows), (_CODECS.index(call.mode),))


def decode(call: DecodeCall) -> Launched:
    return launch("decode_rows", call, (call.rows, call.out), (_CODECS.index(call.mode),))


def attend(call: AttendCall) -> Launched:
    sides = (call.keys, call.key_mode), (call.values, call.value_mode)
    codecs = [_CODECS.index(rows.dtype if mode == "none" else mode) for rows, mode in sides]
    tensors = call.query, call.keys, call.values, call.block_table, call.length, call.out
    return launch("attend", call, tensors, (*codecs, call.causal, call.scale))
