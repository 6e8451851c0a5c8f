"""The registered op behind build_decoder_info. Bit i of `outputs` asks for field i."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Size
from npu_ops._core.op import Arguments, Out, Outputs, op
from npu_ops._core.outputs import overlap
from npu_ops.ops.metadata import lengths, mask_config, rotary_config
from npu_ops.ops.metadata.calls import DecoderCall, DecoderInfo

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


def _prepare(args: Arguments, outputs: Outputs) -> DecoderCall:
    q_lens, kv_lens, device = args.q_lens, args.kv_lens, args.q_lens.device
    wanted = [name for name in FIELDS if args.outputs & BIT[name]]
    lengths.check_both(q_lens, kv_lens)
    requests = q_lens.shape[0]
    _check_needs(wanted, vars(args) | {"rotary": args.dim or None})
    if "padding_offsets" in wanted:
        checks.check_between("B * max_q_len", requests * args.max_q_len)
    if "encoder_padding_offsets" in wanted:
        checks.check_between("B * max_encoder_len", requests * args.max_encoder_len)
    scales = [_as_scale(name, vars(args)[name], device) for name in ("dequant_qkv", "quant_o")]
    rotary, cache = rotary_config.rule_and_cache(args, device)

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
        if args.max_kv_len is not None and kv_lens is None:
            checks.refuse("kv_lens", "lengths, since the mask has max_kv_len", None)
        mask = mask_config.mask_rule(vars(args))
        kinds["mask"] = mask_config.mask_shape(requests, args)[1:], args.dtype

    _check_apart(outputs.given)
    results: dict[str, Tensor] = {}
    first = first_axes(requests, args.num_tokens, args.num_encoder_tokens)
    for name, length in zip(FIELDS, first, strict=True):
        if name in wanted:
            axes, dtype = kinds.get(name, ((), torch.int32))
            results[name] = outputs.allocate(name, (length, *axes), dtype, label=f"out.{name}")
    if mask is not None:
        results["mask"] = mask_config.with_heads(results["mask"])
    sizes = q_lens, kv_lens, args.max_q_len, args.max_encoder_len
    return DecoderCall(
        DecoderInfo(**results), device, *sizes, mask, rotary, cache, scales[0], scales[1], args.bmm1
    )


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
            if overlap(buffer, other):
                checks.refuse(f"out.{name}", "memory of its own", f"part of out.{other_name}")


@op(_prepare, out=Out(tuple(f"{name}?" for name in FIELDS)), internal=True)
def build_decoder_info(
    q_lens: Tensor,
    kv_lens: Tensor | None,
    outputs: int,
    max_q_len: Size | None,
    max_encoder_len: Size | None,
    num_tokens: Size | None,
    num_encoder_tokens: Size | None,
    mask_type: str,
    max_kv_len: Size | None,
    window: int | None,
    block_sparse: list[int] | None,
    dtype: torch.dtype,
    dim: int,
    base: float,
    scaling: str,
    scale: float,
    positions: int,
    slow_turns: float,
    fast_turns: float,
    truncate: bool,
    cache: Tensor | None,
    dequant_qkv: Tensor | None,
    quant_o: Tensor | None,
    bmm1: float | None,
    out: list[Tensor | None] | None = None,
    backend: str | None = None,
) -> list[Tensor]:
    """Return the fields that `outputs` asks for, or with `out`, fill its buffers."""
