"""Lets transformers' own compressor run on our streams, when hooks or adapters need its steps.

It keeps a *tail*: the projections of the tokens that its next entry pools, without their bias.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import npu_ops
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.formats import fp8, mxfp4
from npu_ops.integrations.transformers.v4.passes import Pass
from npu_ops.integrations.transformers.v4.streams import Compressed


def read_tail(module: Any, kept: Compressed, shared: Pass, dtype: torch.dtype) -> Tensor:
    """Return [batch, state_groups * ratio, 2 * C], with zeros for the tokens that are missing."""
    (group, name), ratio = kept.state, module.compress_rate
    size, tails = (group.kind.state_groups or 1) * ratio, []
    for seq, start in enumerate(shared.span.starts):
        first = group.kind.first_needed(start)
        rows = group.read(seq, first, start, [name])[name] - _bias(module, first, start)
        to_come = ratio - start % ratio
        tails.append(pad(rows, (0, 0, size - to_come - len(rows), to_come)))
    return torch.stack(tails).to(dtype)


def write(
    module: Any, kept: Compressed, shared: Pass, entries: Tensor, tail: Tensor, groups: Tensor
) -> Tensor:
    """Keep what the module made of the new tokens. Return all entries, as [batch, n, D]."""
    (group, name), ratio, span, finished = kept.state, module.compress_rate, shared.span, []
    for seq, (start, end) in enumerate(zip(span.starts, span.ends, strict=True)):
        count = end // ratio - start // ratio
        finished.append(entries[seq, :count, None])
        rows = torch.cat([groups[seq, :count, -ratio:].flatten(0, 1), tail[seq, -ratio:]])
        rows = rows[start % ratio :][: end - start] + _bias(module, start, end)
        group.write(seq, start, end - start, {name: rows})
    slots, _ = shared.slots(kept.entries.group)
    npu_ops.write_packed_cache(kept.rows, slots, _rotated(kept, torch.cat(finished).float()))

    most = -(-(span.first + span.tokens) // ratio)
    every = [_read_entries(kept, seq, end // ratio) for seq, end in enumerate(span.ends)]
    return torch.stack([pad(x, (0, 0, 0, most - len(x))) for x in every]).to(entries.dtype)


def _bias(module: Any, start: int, end: int) -> Tensor:
    """Return what the state's rows for these tokens have beyond their projections."""
    bias = module.position_bias.float()
    places = torch.arange(start, end, device=bias.device) % len(bias)
    return pad(bias[places], (bias.shape[1], 0))


def _read_entries(kept: Compressed, seq: int, count: int) -> Tensor:
    names = [stream.name for stream in (kept.entries, kept.scales) if stream is not None]
    values, *scales = (x[:, 0] for x in kept.entries.group.read(seq, 0, count, names).values())
    if values.dtype == torch.uint8:
        values = mxfp4.decode(values, scales[0].view(torch.float8_e8m0fnu))
    elif scales:
        values = fp8.to_float(values) * scales[0][:, None]
    return _rotated(kept, values)


def _rotated(kept: Compressed, rows: Tensor) -> Tensor:
    """The Hadamard transform is its own inverse."""
    width = rows.shape[-1]
    return butterflies(rows) * width**-0.5 if kept.takes_hadamard(width) else rows
