"""Moves tokens between a padded batch and the packed (TND) layout, in plain PyTorch."""

import math

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks, torch_private
from npu_ops.formats import fp8


def pack_tokens(padded: Tensor, padding_offsets: Tensor) -> Tensor:
    """Return the real tokens of `padded` [B, S, ...] end to end, as [tokens, ...].

    `padding_offsets` comes from `build_decoder_info` with `max_q_len` = S.
    """
    checks.check_least_rank("padded", checks.as_tensor("padded", padded), 2, "[B, S, ...]")
    rows = _padded_rows(padding_offsets, padded.shape[0] * padded.shape[1], padded.device)
    if _moves_as_bytes(padded):
        return padded.view(torch.int8).flatten(0, 1).index_select(0, rows).view(padded.dtype)
    return padded.flatten(0, 1).index_select(0, rows)


def unpack_tokens(
    packed: Tensor, padding_offsets: Tensor, batch_size: int, max_len: int, *, fill: float = 0
) -> Tensor:
    """Undo `pack_tokens`: return [batch_size, max_len, ...], with `fill` as the padding."""
    checks.check_least_rank("packed", checks.as_tensor("packed", packed), 1, "[tokens, ...]")
    shape = checks.as_size("batch_size", batch_size), checks.as_size("max_len", max_len)
    checks.check_between("batch_size * max_len", shape[0] * shape[1])
    _check_fill(fill, packed.dtype)
    rows = _padded_rows(padding_offsets, shape[0] * shape[1], packed.device)
    if packed.shape[0] != rows.shape[0]:
        checks.refuse("packed", f"{rows.shape[0]} tokens, like padding_offsets", packed.shape[0])
    items = packed
    if as_bytes := _moves_as_bytes(packed):
        items = packed.view(torch.int8)
        fill = torch.full((), fill, dtype=packed.dtype, device="cpu").view(torch.int8).item()
    padded = items.new_full((shape[0] * shape[1], *packed.shape[1:]), fill)
    padded[rows] = items
    return (padded.view(packed.dtype) if as_bytes else padded).view(*shape, *packed.shape[1:])


def _moves_as_bytes(tensor: Tensor) -> bool:
    """CANN cannot index or fill fp8. Elsewhere a view would only cut off the gradient."""
    return fp8.is_fp8(tensor.dtype) and tensor.device.type == "npu"


def _check_fill(fill: float, dtype: torch.dtype) -> None:
    value = fill if isinstance(fill, int) else checks.as_real("fill", fill)
    if dtype.is_floating_point or dtype.is_complex:
        fits = not torch.finfo(dtype).max < abs(value) < math.inf
    elif dtype == torch.bool:
        fits = value in (0, 1)
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not fits:
        checks.refuse("fill", f"a value that {dtype} holds", fill)


def _padded_rows(padding_offsets: Tensor, padded_rows: int, device: torch.device) -> Tensor:
    name = "padding_offsets"
    checks.check_rank(name, checks.as_tensor(name, padding_offsets), 1, "[tokens]")
    checks.check_kind(name, padding_offsets, checks.INDEX_DTYPES, device)
    tokens = padding_offsets.shape[0]
    offsets, spare = padding_offsets.long(), padded_rows - tokens
    previous = torch.cat([offsets.new_zeros(1), offsets])[:-1]
    bad = (offsets < previous) | (offsets > spare)
    if torch.compiler.is_compiling():
        if device.type == "cpu":
            torch_private.assert_in_graph(
                ~bad.any(), f"{name}: expected rising offsets within the padding"
            )
    elif spare < 0:
        checks.refuse(name, f"at most the padded batch's {padded_rows} tokens", tokens)
    elif dispatch.checks_values_on(device.type):
        expected = f"offsets that never fall, from 0 to the batch's {spare} padding tokens"
        checks.check_entries(name, padding_offsets, bad, expected)
    return torch.arange(tokens, device=device) + offsets.clamp(0, spare)
