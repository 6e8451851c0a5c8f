"""Sparse attention that also returns each head's largest logit, as FlashMLA's prefill does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops._core.annotations import Finite
from npu_ops._core.op import OPS, Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.ops.attention.calls import SparseCall
from npu_ops.ops.attention.inputs import check_and_convert


def _prepare(args: Arguments, outputs: Outputs) -> SparseCall:
    unset = OPS["sparse_attention"].options | {"causal": False}
    call, rows = check_and_convert(Arguments(**unset | vars(args))), tuple(args.query.shape[:-1])
    out = outputs.allocate("out", (*rows, call.value.shape[3]), args.query.dtype)
    max_logits, lse = (outputs.allocate(x, rows, torch.float32) for x in ("max_logits", "lse"))
    return call._replace(out=out, lse=lse, max_logits=max_logits)


@op(_prepare)
def sparse_attention_statistics(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    scale: Finite,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> list[Tensor]:
    """Return out, max_logits and lse, for dense BSND tensors and no causal mask."""


@samples(sparse_attention_statistics, tolerance=1e-4)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    for dtype in (torch.float32, torch.bfloat16):
        heads, key = sampler.size(16, most=17), sampler.normal(1, 200, 1, 576, dtype=dtype)
        indices = torch.randint(-1, 200, (1, 3, 1, sampler.size(96)), generator=sampler.generator)
        sample = {"query": sampler.normal(1, 3, heads, 576, dtype=dtype), "indices": indices}
        yield sample | {
            "key": key,
            "value": key[..., :512],
            "scale": 0.05,
            "sinks": sampler.normal(heads),
        }
