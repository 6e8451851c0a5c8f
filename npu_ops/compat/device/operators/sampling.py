"""The sampler's filter of logits."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    FLOATS,
    INT32,
    expect,
    expect_entries,
    expect_optional,
)
from npu_ops.compat.device.operators.declaration import operator


@operator(
    "npu::npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
    modes="""Top-k, top-p or both. Logits that tie with the k-th are kept. A k past the vendor's
    documented 1024 is taken, since vLLM passes the vocabulary's size to mean no limit.""",
    source="op-plugin's page, and vllm-ascend's caller.",
)
def npu_top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    rows, vocabulary = expect("logits", logits, ("B", "V"), FLOATS).shape
    expect_optional("p", p, (rows,), (logits.dtype,))
    expect_optional("k", k, (rows,), INT32)
    if p is None and k is None:
        checks.refuse("p", "a tensor, since k is None", None)
    rising, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        expect_entries("k", k, 1, checks.INT32_MAX)
        kth = rising.gather(1, (vocabulary - k.long()).clamp(min=0)[:, None])
        rising = rising.masked_fill(rising < kth, -torch.inf)
    if p is not None:
        dropped = rising.float().softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -torch.inf)
    return logits.new_empty(logits.shape).scatter(1, order, rising)
