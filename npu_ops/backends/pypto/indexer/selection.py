"""Adapts an indexer call to the kernel."""

from functools import partial

import torch
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.ascend import operands
from npu_ops.backends.interface import kernel
from npu_ops.backends.pypto import launch, runtime
from npu_ops.backends.pypto.indexer.options import FIXPIPE_DIVISOR, Selecting
from npu_ops.backends.pypto.runtime import Launch
from npu_ops.batch import Placement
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


def _selecting(call: IndexerCall) -> Selecting:
    batch = call.inputs.batch
    return Selecting(call.tiling, batch.causal, batch.key_ranges is not None)


def _variant(call: IndexerCall) -> object:
    assert call.indices is not None
    inputs, scale = call.inputs, call.inputs.key_scale
    sizes = *inputs.query.shape[2:], inputs.key.shape[1], call.indices.shape[-1]
    return _selecting(call), sizes, call.scores is None, None if scale is None else scale.dtype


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
        launch.unsupported(_variant(call), call.device),
        operands.unsupported_key_scale(inputs, (torch.float16, torch.float32)),
        unsupported_shape(heads, width, inputs.key.shape[1], call.indices.shape[-1], call.tiling),
    )


def _copies_a_cache(call: IndexerCall | None) -> bool:
    caches = () if call is None else (call.inputs.key, call.inputs.key_scale)
    return any(each is not None and not each.is_contiguous() for each in caches)


_declared = partial(
    kernel,
    supports=INDEXER_OPTIONS | {"causal", "key_ranges", "return_scores"},
    unsupported_reason=_unsupported_reason,
    is_fallback=_copies_a_cache,
)


@_declared("lightning_indexer_decode")
def run_decode(call: IndexerCall) -> None:
    if call.has_no_work:
        return call.select_nothing()
    keys = call.inputs.batch.keys
    # That entry reads these early, so it must not get a copy that the device has yet to make.
    if not all(x is not None and x is _as_int32(x) for x in (keys.lens, keys.table)):
        return run_ragged(call)
    inputs, _ = _flat_inputs(call)
    with launch.falling_back(_variant(call), call.device):
        launch.run(Launch("indexer_decode", inputs, _flat_outputs(call), call.tiling))


@_declared("lightning_indexer")
def run_ragged(call: IndexerCall) -> None:
    batch = call.inputs.batch
    if call.has_no_work or batch.queries.lens is not None:
        call.select_nothing()  # for the tokens outside every request
    if call.has_no_work:
        return
    (inputs, divisors), outputs = _flat_inputs(call), _flat_outputs(call)
    spans = _spans(batch.queries, call.device)
    ranges = torch.empty_like(spans) if batch.key_ranges is None else _as_int32(batch.key_ranges)
    entry, inputs = "indexer_ragged", (*inputs, spans, ranges.view(-1, 2))
    if call.scores is not None:
        if divisors is None:
            divisors = torch.ones(len(outputs[0]), 1, dtype=torch.float32, device=call.device)
        entry, inputs = "indexer_scored", (*inputs, divisors * FIXPIPE_DIVISOR)
    with launch.falling_back(_variant(call), call.device):
        launch.run(Launch(entry, inputs, outputs, _selecting(call)))
    if not call.sorted:
        order = operands.rising_order(outputs[0])
        for output in outputs:
            output.copy_(output.gather(-1, order))


def _spans(queries: Placement, device: torch.device) -> Tensor:
    """Each request's first token and end, in int32, which A2 and A3 sum on their vector cores."""
    inner = queries.inner
    counts = inner if queries.lens is None else queries.lens.clamp(0, inner).int()
    if queries.packed:
        assert isinstance(counts, Tensor)
        ends = counts.cumsum(0, dtype=torch.int32)
        return torch.stack([ends - counts, ends], 1).clamp_(0, inner)
    firsts = torch.arange(0, queries.outer * inner, inner, dtype=torch.int32, device=device)
    return torch.stack([firsts, firsts + counts], 1)


def _flat_inputs(call: IndexerCall) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Also return what each token's weights were divided by, if its scores need that."""
    inputs, keys, divisors = call.inputs, call.inputs.batch.keys, None
    assert keys.lens is not None
    assert keys.table is not None
    if call.scores is None or inputs.ascend_rounding:
        weights, query_scale = operands.head_factors(inputs, torch.float16, torch.float16)
    else:
        product = operands.head_product(inputs, torch.float32)
        largest = product.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        query_scale, divisors = (product / largest).half(), largest.reshape(-1, 1)
        weights = torch.ones_like(query_scale)
    flat = (
        inputs.query.flatten(0, 2),
        query_scale.flatten(0, 1),
        inputs.key.flatten(0, 2),
        operands.key_scale(inputs, torch.float16)[..., 0],
        weights.flatten(0, 1),
    )
    return (*(x.contiguous() for x in flat), _as_int32(keys.lens), _as_int32(keys.table)), divisors


def _flat_outputs(call: IndexerCall) -> tuple[Tensor, ...]:
    return tuple(x.view(-1, 1, x.shape[-1]) for x in (call.indices, call.scores) if x is not None)


def _as_int32(integers: Tensor) -> Tensor:
    if integers.dtype != torch.int32:
        integers = integers.clamp(-1, torch.iinfo(torch.int32).max).int()
    return integers.contiguous()
