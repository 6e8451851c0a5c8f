"""kv_b_proj folded into the query and the output, so that attention reads latents as they are.

`up` is its matrix as [heads, key and then value channels, latent channels]. A decode step does
little but read it, and torch's batched product is slow at that on a CPU in half precision.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_FEW_TOKENS = 8


def to_latent(query: Tensor, up: Tensor) -> Tensor:
    """[batch, tokens, heads, key channels] -> [batch, tokens, heads, latent channels]."""
    rows, tokens, heads, width = query.shape
    matrices = up[:, :width]
    if _in_half_on_a_cpu(query, up):
        if rows * tokens <= _FEW_TOKENS and up.is_contiguous():
            # Each result is a weighted sum of some rows of `up`, which is what a bag is.
            bags = _key_rows(heads, up.shape[1], width, rows * tokens)
            table, weights = up.detach().flatten(0, 1), query.reshape(-1, width)
            sums = embedding_bag(bags, table, mode="sum", per_sample_weights=weights)
            return sums.view(rows, tokens, heads, -1)
        # Without oneDNN's half products, only dot products of contiguous rows are vectorised.
        matrices = matrices.mT.contiguous().mT
    return _by_head(query, matrices)


def from_latent(mixed: Tensor, up: Tensor, width: int) -> Tensor:
    """[batch, tokens, heads, latent channels] -> [batch, tokens, heads, `width` value channels]."""
    rows, tokens, heads, _ = mixed.shape
    matrices = up[:, -width:]
    if not mixed.is_cpu or rows * tokens > _FEW_TOKENS:
        return _by_head(mixed, matrices.mT)
    columns = mixed.flatten(0, 1).permute(1, 2, 0)
    if _in_half_on_a_cpu(mixed, up):  # oneDNN would copy the matrices, for the gaps between them
        products = torch.stack(list(map(torch.mm, matrices, columns)))
    else:
        products = torch.bmm(matrices, columns)
    return products.permute(2, 0, 1).view(rows, tokens, heads, width)


def _in_half_on_a_cpu(x: Tensor, up: Tensor) -> bool:
    return x.is_cpu and x.dtype == up.dtype != torch.float32


@lru_cache(maxsize=2 * _FEW_TOKENS)
def _key_rows(heads: int, rows_a_head: int, width: int, tokens: int) -> Tensor:
    rows = torch.arange(heads * rows_a_head, dtype=torch.int32, device="cpu")
    return rows.view(heads, -1)[:, :width].repeat(tokens, 1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[batch, tokens, heads, m] x [heads, m, n] -> [batch, tokens, heads, n]."""
    product = torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices)
    return product.transpose(0, 1).view(*x.shape[:3], -1)
