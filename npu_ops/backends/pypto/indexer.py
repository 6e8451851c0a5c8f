"""Adapts an indexer call to the kernel."""

import torch
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.ascend import operands
from npu_ops.backends.interface import kernel
from npu_ops.backends.pypto import launch, runtime
from npu_ops.backends.pypto.runtime import Launch
from npu_ops.ops.indexer.calls import INDEXER_OPTIONS, IndexerCall, Tiling

_HEADS, _WIDTHS, _PAGE_SIZES = Sizes(128, step=16), Sizes(256, step=32), Sizes(1024, step=16)
_TOP_K = Sizes(2048)
# Both are unrolled, so larger ones would take minutes to be refused by the compiler.
_S1_TILES, _TOPK_TILES = Sizes(8), Sizes(16384)


def unsupported_shape(heads: int, width: int, page_size: int, k: int, tiling: Tiling) -> str | None:
    return first_reason(
        unsupported("heads", heads, _HEADS),
        unsupported("channels a head", width, _WIDTHS),
        unsupported("keys a page", page_size, _PAGE_SIZES),
        unsupported("selected keys", k, _TOP_K),
        unsupported("configs.s1_tile", tiling.s1_tile, _S1_TILES),
        unsupported("configs.topk_tile", tiling.topk_tile, _TOPK_TILES),
    )


def _unsupported_reason(call: IndexerCall) -> str | None:
    if call.has_no_work:
        return None
    inputs, (_, _, heads, width) = call.inputs, call.inputs.query.shape
    assert call.indices is not None
    if inputs.query.dtype != torch.int8 or inputs.batch.keys.table is None:
        return "it takes only paged int8 keys"
    if max(inputs.key.numel(), inputs.query.numel(), call.indices.numel()) > runtime.LARGEST_TENSOR:
        return f"it takes tensors of up to {runtime.LARGEST_TENSOR} elements"
    return first_reason(
        runtime.unsupported_device(call.device),
        operands.unsupported_key_scale(inputs, (torch.float16,)),
        unsupported_shape(heads, width, inputs.key.shape[1], call.indices.shape[-1], call.tiling),
    )


@kernel(
    "lightning_indexer_decode", supports=INDEXER_OPTIONS, unsupported_reason=_unsupported_reason
)
def run_decode(call: IndexerCall) -> None:
    if call.has_no_work:
        return call.select_nothing()
    keys = call.inputs.batch.keys
    # That entry reads these early, so it must not get a copy that the device has yet to make.
    if not all(x is not None and x is _as_int32(x) for x in (keys.lens, keys.table)):
        return run_ragged(call)
    launch.run(Launch("indexer_decode", _flat_inputs(call), (_flat_indices(call),), call.tiling))


@kernel("lightning_indexer", supports=INDEXER_OPTIONS, unsupported_reason=_unsupported_reason)
def run_ragged(call: IndexerCall) -> None:
    call.select_nothing()  # for the tokens outside every request
    if call.has_no_work:
        return
    queries = call.inputs.batch.queries
    counts = queries.lengths(call.device)
    if queries.packed:
        firsts = (counts.cumsum(0) - counts).clamp(max=queries.inner)
        counts = counts.minimum(queries.inner - firsts)
    else:
        firsts = torch.arange(queries.outer, device=call.device) * queries.inner
    inputs = (*_flat_inputs(call), torch.stack([firsts, counts], 1).int())
    indices = _flat_indices(call)
    launch.run(Launch("indexer_ragged", inputs, (indices,), call.tiling))
    if not call.sorted:
        indices.copy_(operands.by_rising_position(indices))


def _flat_inputs(call: IndexerCall) -> tuple[Tensor, ...]:
    inputs, keys = call.inputs, call.inputs.batch.keys
    assert keys.lens is not None
    assert keys.table is not None
    weights, query_scale = operands.head_factors(inputs, torch.float16, torch.float16)
    flat = (
        inputs.query.flatten(0, 2),
        query_scale.flatten(0, 1),
        inputs.key.flatten(0, 2),
        operands.key_scale(inputs, torch.float16)[..., 0],
        weights.flatten(0, 1),
    )
    return *(x.contiguous() for x in flat), _as_int32(keys.lens), _as_int32(keys.table)


def _flat_indices(call: IndexerCall) -> Tensor:
    assert call.indices is not None
    return call.indices.view(-1, 1, call.indices.shape[-1])


def _as_int32(integers: Tensor) -> Tensor:
    if integers.dtype != torch.int32:
        integers = integers.clamp(-1, torch.iinfo(torch.int32).max).int()
    return integers.contiguous()
