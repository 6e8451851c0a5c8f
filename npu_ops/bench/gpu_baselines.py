"""PyTorch's compositions for a GPU. They skip lengths, -1 and the causal mask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_ops.bench.attention import LATENT, SCALE
from npu_ops.bench.timing import Work


def scores_of(query: Tensor, key: Tensor, weights: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    dots = key[table].flatten(1, 3).bfloat16() @ query.bfloat16().mT
    return (dots.float().relu() * weights[:, None]).sum(-1) * scales[table].flatten(1)


def indexers(given: dict[str, Any], k: int) -> dict[str, Work]:
    """For one token a request."""
    inputs = given["query"][:, 0], given["key"], given["weights"][:, 0], given["key_scale"]
    score = partial(torch.compile(scores_of, dynamic=False), *inputs, given["block_table"])
    return {"compiled product + torch.topk": lambda: torch.topk(score(), k, sorted=False).indices}


def attend(query: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    keys = cache.flatten(0, 2)[slots]
    weights = (query @ keys.mT).float().mul(SCALE).softmax(-1)
    return weights.to(keys.dtype) @ keys[..., :LATENT]


def attentions(*inputs: Tensor) -> dict[str, Work]:
    return {"compiled gather + matmul": partial(torch.compile(attend, dynamic=False), *inputs)}
