"""Adapts a call of the indexer's prolog to the kernel, which does all of it in one launch."""

import functools

import torch
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.pypto import launch, runtime
from npu_ops.backends.pypto.indexer.options import Rotating
from npu_ops.backends.pypto.runtime import Launch
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.ops.indexer.calls import PROLOG_OPTIONS, PrologCall

# Each part of a row must start on one of the vector buffer's 32-byte boundaries.
_HEADS, _WIDTHS, _PAIRS = Sizes(128), Sizes(256, step=32), Sizes(128, step=8)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _inputs(call: PrologCall) -> tuple[Tensor, ...]:
    return call.query, call.key, call.weights, call.cos, call.sin, call.norm_weight, call.norm_bias


def _caches(call: PrologCall) -> list[Tensor]:
    return [each for each in (call.key_cache, call.key_scale_cache) if each is not None]


def _rotating(call: PrologCall) -> Rotating:
    sizes = call.query.shape[1], call.cos.shape[1]
    return Rotating(*sizes, call.interleaved, call.rope_last, call.hadamard, call.eps)


def _variant(call: PrologCall) -> object:
    return (
        _rotating(call),
        call.query.shape[2],
        *(x.dtype for x in (*_inputs(call), *_caches(call))),
    )


def _unsupported_reason(call: PrologCall) -> str | None:
    (_, heads, width), caches = call.query.shape, _caches(call)
    if call.key_cache.dtype not in (torch.int8, *_FLOATS):
        return "it writes only int8 or floats of 16 or 32 bits"
    if any(each.dtype not in _FLOATS for each in (*_inputs(call), *caches[1:])):
        return "it takes only floats of 16 or 32 bits"
    if call.interleaved and not call.hadamard:
        return "it takes interleaved rope only with hadamard"
    if not all(each.is_contiguous() and each.numel() for each in caches):
        return "it takes only contiguous caches that have a slot"
    if max(call.query.numel(), call.key_cache.numel()) > runtime.LARGEST_TENSOR:
        return f"it takes tensors of up to {runtime.LARGEST_TENSOR} elements"
    return first_reason(
        unsupported("heads", heads, _HEADS),
        unsupported("channels a head", width, _WIDTHS),
        unsupported("pairs that take rope", call.cos.shape[1], _PAIRS),
        launch.unsupported(_variant(call), call.device),
    )


@kernel(
    "indexer_prolog",
    supports=PROLOG_OPTIONS - {"use_ue8m0"},
    unsupported_reason=_unsupported_reason,
)
def run(call: PrologCall) -> None:
    tokens, heads, width = call.query.shape
    if tokens == 0:
        return
    form = _rotating(call)
    inputs = (
        call.query.contiguous().view(-1, width),
        *map(_with_gaps, (call.key, call.weights, call.cos, call.sin)),
        *(each.contiguous()[None] for each in (call.norm_weight, call.norm_bias)),
        _signs(width, form.pairs if call.interleaved else 0, call.rope_last, call.device),
        _as_words(call.slots),
    )
    outputs = [call.query_out.view(-1, width), call.weights_out]
    outputs += [each.detach().view(-1, each.shape[-1]) for each in _caches(call)]
    if call.query_scale is not None:
        outputs.append(call.query_scale.view(tokens * heads, 1))
    entry = "prolog_to_floats" if call.query_scale is None else "prolog_to_codes"
    with launch.falling_back(_variant(call), call.device):
        launch.run(Launch(entry, inputs, tuple(outputs), form))


def _with_gaps(rows: Tensor) -> Tensor:
    """A slice of wider rows, such as half of a rope table, as contiguous rows that start alike."""
    count, (pitch, step) = len(rows), rows.stride()
    end = (int(rows.storage_offset()) + count * pitch) * rows.itemsize
    fits = end <= rows.untyped_storage().nbytes() and count * pitch <= runtime.LARGEST_TENSOR
    if fits and count > 1 and step == 1 and pitch > rows.shape[1]:
        return rows.as_strided((count, pitch), (pitch, 1))
    return rows.contiguous()


def _as_words(slots: Tensor) -> Tensor:
    """int32 [tokens, 1 or 2], the low word first. A kernel can read only int32 as a number."""
    return slots.contiguous().as_strided((len(slots), 1), (1, 1)).view(torch.int32)


@functools.cache  # a copy to a device waits for it
def _signs(width: int, interleaved_pairs: int, rope_last: bool, device: torch.device) -> Tensor:
    """Hadamard's matrix, for rows whose interleaved pairs the kernel has split into two halves."""
    order = list(range(width))
    first = width - 2 * interleaved_pairs if rope_last else 0
    roped = slice(first, first + 2 * interleaved_pairs)
    order[roped] = order[roped][::2] + order[roped][1::2]
    identity = torch.eye(width, dtype=torch.float32, device="cpu")
    # Other widths are only for calls without the transform.
    return (butterflies(identity) if width.bit_count() == 1 else identity)[order].to(device)
