"""Launches the C++ indexer, its prolog and top-k."""

import torch

from npu_ops.backends.cpu.extension import batch_arguments, fields, launch
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.formats.keys import MXFP4
from npu_ops.ops.indexer import calls
from npu_ops.ops.indexer.calls import IndexerCall, PrologCall, TopkCall


@kernel(
    *calls.SELECTING_OPS,
    "lightning_indexer_scores",
    supports=calls.INDEXER_OPTIONS | {"causal", "key_ranges", "return_scores", "compress_ratio"},
)
def indexer(call: IndexerCall) -> object:
    inputs = call.inputs
    scales = fields(inputs, "query_scale key_scale")
    if inputs.format != MXFP4:
        scales = {name: upcast_fp8(each) for name, each in scales.items()}
    return launch(
        "indexer",
        call,
        **batch_arguments(inputs.batch),
        **fields(inputs, "query key ascend_rounding"),
        **scales,
        weights=upcast_fp8(inputs.weights),
        **fields(call, "indices scores sorted"),
        format=inputs.format.name,
        columns=inputs.batch.keys.capacity if call.indices is None else call.indices.shape[-1],
    )


def _unsupported_scores(call: TopkCall) -> str | None:
    if call.scores.dtype == torch.float64:
        return "it ranks in float32, which would tie distinct float64 scores"
    return None


@kernel("topk", supports={"lengths", "sorted"}, unsupported_reason=_unsupported_scores)
def topk(call: TopkCall) -> object:
    lengths = None if call.lengths is None else call.lengths.reshape(-1)
    return launch("topk", call, **fields(call, "scores indices sorted"), lengths=lengths)


@kernel("indexer_prolog", supports=calls.PROLOG_OPTIONS)
def prolog(call: PrologCall) -> object:
    return launch("prolog", call, **call._asdict())
