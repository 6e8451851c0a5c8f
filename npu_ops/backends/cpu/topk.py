import torch

from npu_ops.backends.cpu.extension import Launched, launch
from npu_ops.ops.indexer.calls import TopkCall


def refusal(call: TopkCall) -> str | None:
    if call.scores.dtype == torch.float64:
        return "it ranks in float32, which would tie distinct float64 scores"
    return None


def run(call: TopkCall) -> Launched:
    lengths = None if call.lengths is None else call.lengths.reshape(-1)
    return launch("topk", call, (call.scores, lengths, call.indices), (call.sorted,))
