"""The registered op behind build_decoder_info. Bit i of `outputs` asks for field i."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.op import Run
from npu_ops.ops.metadata import lengths as decoder_lengths
from npu_ops.ops.metadata import mask_config, rotary_config
from npu_ops.ops.metadata.calls import DecoderCall, DecoderInfo, RotaryRule

FIELDS = DecoderInfo._fields
BIT = {name: 1 << place for place, name in enumerate(FIELDS)}

_NEEDS = {
    "kv_offsets": ("kv_lens",),
    "padding_offsets": ("max_q_len", "num_tokens"),
    "encoder_padding_offsets": ("kv_lens", "max_encoder_len", "num_encoder_tokens"),
    "padding_count": ("max_q_len",),
    "tokens_info": ("num_tokens",),
    "mask": ("max_q_len",),
    "inv_freq": ("kv_lens", "rotary"),
    "bmm1_scale": ("dequant_qkv", "bmm1"),
    "bmm2_scale": ("dequant_qkv", "quant_o"),
}


def first_axes(requests: int, tokens: Any, encoder_tokens: Any) -> tuple[int, ...]:
    """Return the length of each of DecoderInfo's fields."""
    offsets = (requests + 1,) * 3
    return *offsets, tokens, encoder_tokens, requests, tokens, requests, requests, 2, 1, 1


def _decoder_info(run: Run, *arguments: Any) -> list[Tensor]:
    buffers = dict(zip(FIELDS, arguments, strict=False))
    q_lens, kv_lens, outputs, max_q_len, max_encoder_len, tokens, encoder_tokens = arguments[12:19]
    mask_type, max_kv_len, window, block_sparse, mask_dtype = arguments[19:24]
    *rotary_numbers, cache, dequant_qkv, quant_o, bmm1, backend = arguments[24:]
    rotary = RotaryRule(*rotary_numbers)
    wanted = [name for name in FIELDS if outputs & BIT[name]]

    decoder_lengths.check_both(q_lens, kv_lens)
    requests, device = q_lens.shape[0], q_lens.device
    sizes = {
        "max_q_len": max_q_len,
        "max_encoder_len": max_encoder_len,
        "num_tokens": tokens,
        "num_encoder_tokens": encoder_tokens,
    }
    scales = {"dequant_qkv": dequant_qkv, "quant_o": quant_o}
    given = sizes | scales | {"kv_lens": kv_lens, "rotary": rotary.dim or None, "bmm1": bmm1}
    _check_needs(wanted, given)
    if "padding_offsets" in wanted:
        checks.check_between("B * max_q_len", requests * max_q_len)
    if "encoder_padding_offsets" in wanted:
        checks.check_between("B * max_encoder_len", requests * max_encoder_len)
    for name, size in sizes.items():
        checks.check_between(name, size)
    dequant_qkv, quant_o = (_as_scale(name, scale, device) for name, scale in scales.items())
    cache = rotary_config.cache_in_use(rotary, cache, device)

    # What is not int32 with one axis: its other axes, and its dtype.
    kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "tokens_info": ((2,), torch.int32),
        "inv_freq": ((rotary.dim // 2,), torch.float32),
        "bmm1_scale": ((), torch.float32),
        "bmm2_scale": ((), torch.float32),
        "tile_counter": ((), torch.uint32),
    }
    mask = None
    if "mask" in wanted:
        if max_kv_len is not None and kv_lens is None:
            checks.refuse("kv_lens", "lengths, since the mask has max_kv_len", None)
        checks.check_dtype("dtype", mask_dtype, mask_config.DTYPES)
        mask = mask_config.mask_rule(mask_type, max_kv_len, window, block_sparse)
        shape = mask_config.mask_shape(requests, max_q_len, max_kv_len, block_sparse)
        kinds["mask"] = shape[1:], mask_dtype

    _check_apart(buffers)
    inputs = q_lens, kv_lens, cache, dequant_qkv, quant_o
    results: dict[str, Tensor] = {}
    for name, length in zip(FIELDS, first_axes(requests, tokens, encoder_tokens), strict=True):
        if name in wanted:
            axes, dtype = kinds.get(name, ((), torch.int32))
            shape = length, *axes
            results[name] = library.output(
                f"out.{name}", buffers[name], shape, dtype, q_lens, inputs
            )

    out = DecoderInfo(**results)
    if out.mask is not None:
        out = out._replace(mask=mask_config.with_heads(out.mask))
    lengths = q_lens, kv_lens, max_q_len, max_encoder_len
    call = DecoderCall(out, device, *lengths, mask, rotary, cache, dequant_qkv, quant_o, bmm1)
    run("build_decoder_info", call, backend)
    return [library.deliver(result, buffers[name]) for name, result in results.items()]


def _check_needs(wanted: list[str], given: dict[str, object]) -> None:
    for name in wanted:
        for need in _NEEDS.get(name, ()):
            if given[need] is None:
                checks.refuse(need, f"a value, since {name} is asked for", None)


def _as_scale(name: str, scale: Tensor | None, device: torch.device) -> Tensor | None:
    scale = scale[None] if scale is not None and scale.ndim == 0 else scale
    checks.check_tensor(name, scale, (1,), (torch.float32,), device)
    return scale


def _check_apart(buffers: dict[str, Tensor | None]) -> None:
    """Buffers may be slices of one workspace, but not the same slice."""
    given = [(name, buffer) for name, buffer in buffers.items() if buffer is not None]
    for place, (name, buffer) in enumerate(given):
        for other_name, other in given[:place]:
            if library.overlap(buffer, other):
                checks.refuse(f"out.{name}", "memory of its own", f"part of out.{other_name}")


_ARGUMENTS = (
    "Tensor q_lens, Tensor? kv_lens, int outputs, SymInt? max_q_len, SymInt? max_encoder_len, "
    f"SymInt? num_tokens, SymInt? num_encoder_tokens, {mask_config.SCHEMA}, "
    f"{rotary_config.SCHEMA}, Tensor? dequant_qkv, Tensor? quant_o, float? bmm1, "
    "str? backend=None"
)
_BUFFERS = ", ".join(f"Tensor({chr(97 + place)}!)? {name}" for place, name in enumerate(FIELDS))
new = library.register("build_decoder_info", _ARGUMENTS, "Tensor[]", _decoder_info, len(FIELDS))
into = library.register_into("build_decoder_info", _BUFFERS, _ARGUMENTS, _decoder_info)
