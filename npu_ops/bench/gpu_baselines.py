"""PyTorch's compositions for a GPU. They skip lengths, -1 and the causal mask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_ops._core.torch_private import int8_matmul
from npu_ops.bench.attention import LATENT, SCALE
from npu_ops.bench.timing import Work


def scores_by(
    product: str, query: Tensor, key: Tensor, factors: Tensor, scales: Tensor, table: Tensor
) -> Tensor:
    keys = key[table].flatten(1, 3)
    if product == "int8":
        dots = int8_matmul(keys[0], query[0].T)[None]
    else:
        dots = keys.bfloat16() @ query.bfloat16().mT
    return (dots.float().relu() * factors[:, None]).sum(-1) * scales[table].flatten(1)


def indexers(given: dict[str, Any], k: int) -> dict[str, Work]:
    factors = given["weights"][:, 0].float() * given["query_scale"][:, 0]
    inputs = given["query"][:, 0], given["key"], factors, given["key_scale"], given["block_table"]
    compiled = torch.compile(scores_by, dynamic=False)

    def select(product: str) -> Tensor:
        return torch.topk(compiled(product, *inputs), k).indices

    products = (
        ("bfloat16", "int8") if len(factors) == 1 else ("bfloat16",)
    )  # _int_mm has no batches
    return {f"compiled {each} product + torch.topk": partial(select, each) for each in products}


def attend(query: Tensor, rows: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    positions, size = indices.flatten(1).long(), rows.shape[1]
    keys = rows[table.gather(1, positions // size), positions % size, 0]
    weights = (query[:, 0] @ keys.mT).float().mul(SCALE).softmax(-1)
    return weights.to(keys.dtype) @ keys[..., :LATENT]


def attentions(*inputs: Tensor) -> dict[str, Work]:
    return {"compiled gather + matmul": partial(torch.compile(attend, dynamic=False), *inputs)}
