"""The KV cache's codecs. Every step is in float32, in the order written."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.formats.keys import KEY_FORMATS, TQ_BLOCK
from npu_ops.ops.kv_cache.calls import DecodeCall, EncodeCall, tq_blocks

_SIGNS = [1.0 if sign == "+" else -1.0 for sign in "+-+-++-+--+-++-+--+-+--+-++-+--+"]
# The positive halves, by bits.
_CENTROIDS = {
    3: [0.2451, 0.7560, 1.3439, 2.1519],
    4: [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
}
_BOUNDARIES = {
    3: [0.5005, 1.0500, 1.7479],
    4: [0.2582, 0.5224, 0.7995, 1.0993, 1.4371, 1.8435, 2.4008],
}


def _constant(values: Iterable[float], like: Tensor) -> Tensor:
    return _on_device(tuple(values), like.device)


@functools.cache  # a copy to a device waits for it
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device)


def _mirrored(half: list[float], *middle: float) -> list[float]:
    return [*(-each for each in reversed(half)), *middle, *half]


def _reinterpret(items: Tensor, dtype: torch.dtype) -> Tensor:
    """Read the last axis' bytes as `dtype`."""
    flat = items.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)
    return flat.view(*items.shape[:-1], items.shape[-1] * items.itemsize // dtype.itemsize)


def _regroup_bits(numbers: Tensor, bits: int, new_bits: int) -> Tensor:
    """Read the last axis as a little-endian bit stream, and cut it into numbers of `new_bits`."""
    # By products alone: CANN has no 8-bit arange, and its shifts do not broadcast.
    old_places = _constant((2.0**place for place in range(bits)), numbers).to(torch.uint8)
    new_places = _constant((2.0**place for place in range(new_bits)), numbers).to(torch.uint8)
    stream = (numbers[..., None] & old_places).bool().view(torch.uint8).flatten(-2)
    groups = stream.unflatten(-1, (stream.shape[-1] // new_bits, new_bits))
    regrouped: Tensor = (groups * new_places).sum(-1, dtype=torch.uint8)
    return regrouped


def butterflies(x: Tensor) -> Tensor:
    """Return the Hadamard transform of the last axis, unscaled."""
    width = x.shape[-1]
    for gap in (1 << step for step in range(width.bit_length() - 1)):
        p, q = x.unflatten(-1, (width // (2 * gap), 2, gap)).unbind(-2)
        x = torch.stack([p + q, p - q], -2).flatten(-3)
    return x


def encode_int8(values: Tensor) -> Tensor:
    x = values.float()
    low = x.amin(-1, keepdim=True)
    spread = x.amax(-1, keepdim=True) - low + 0.0  # never -0.0
    levels = torch.full_like(low, 255)  # some devices divide by a number through its reciprocal
    steps = torch.where(spread == 0, 0, (x - low) / spread * 255 - 128)
    codes = steps.trunc() + (2 * steps.frac()).trunc()  # halves round away from zero
    factors = torch.cat([spread / levels, low + 128 * spread / levels], -1)
    return torch.cat(
        [codes.to(torch.int8).view(torch.uint8), _reinterpret(factors, torch.uint8)], -1
    )


def decode_int8(rows: Tensor) -> Tensor:
    scale, bias = _reinterpret(rows[..., -8:], torch.float32).split(1, -1)
    values: Tensor = rows[..., :-8].view(torch.int8) * scale + bias
    return values


def encode_tq(values: Tensor, bits: int) -> Tensor:
    blocks, size = tq_blocks(values)
    size = size.clamp(min=1e-10)[..., None]
    rotated = butterflies(blocks * (1 / size) * _constant(_SIGNS, values)) * TQ_BLOCK**-0.5
    boundaries = _constant(_mirrored(_BOUNDARIES[bits], 0), values)
    indices = torch.bucketize(rotated.contiguous(), boundaries, out_int32=True).to(torch.uint8)
    parts = _reinterpret(size.half(), torch.uint8), _regroup_bits(indices, bits, 8)
    return torch.cat(parts, -1).flatten(-2)


def decode_tq(rows: Tensor, bits: int) -> Tensor:
    block_bytes = 2 + 4 * bits
    blocks = rows.unflatten(-1, (rows.shape[-1] // block_bytes, block_bytes))
    size = _reinterpret(blocks[..., :2], torch.float16).float()
    indices = _regroup_bits(blocks[..., 2:], 8, bits).int()
    rotated = _constant(_mirrored(_CENTROIDS[bits]), rows)[indices]
    signs: Tensor = _constant(_SIGNS, rows) * TQ_BLOCK**-0.5
    return (butterflies(rotated) * signs * size).flatten(-2)


def decoded(rows: Tensor, mode: str, width: int) -> Tensor:
    if mode == "none":
        return rows.float()
    return (
        decode_int8(rows)
        if mode == "int8"
        else decode_tq(rows, KEY_FORMATS[mode].bits)[..., :width]
    )


@kernel("kv_encode")
def encode(call: EncodeCall) -> None:
    values, mode = call.values, call.mode
    call.rows.copy_(
        encode_int8(values) if mode == "int8" else encode_tq(values, KEY_FORMATS[mode].bits)
    )


@kernel("kv_decode")
def decode(call: DecodeCall) -> None:
    call.out.copy_(decoded(call.rows, call.mode, call.out.shape[-1]))
