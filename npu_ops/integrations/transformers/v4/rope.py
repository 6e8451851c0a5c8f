"""V4's rope, which rotates a row's last channels in adjacent pairs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    cos: Tensor  # float32 [batch or 1, tokens, pairs]
    sin: Tensor
    factors: Tensor | None  # both as complex [batch or 1, tokens, 1, pairs], which an NPU lacks

    @staticmethod
    def of(cos: Tensor, sin: Tensor) -> "Rope":
        """transformers repeats each pair's entry."""
        cos, sin = cos[..., ::2].float(), sin[..., ::2].float()
        return Rope(cos, sin, torch.complex(cos, sin).unsqueeze(2) if cos.is_cpu else None)

    def part(self, tokens: slice) -> "Rope":
        factors = None if self.factors is None else self.factors[:, tokens]
        return Rope(self.cos[:, tokens], self.sin[:, tokens], factors)

    def rotate_(self, x: Tensor, back: bool = False) -> Tensor:
        """Rotate a contiguous [batch, tokens, heads, D] in place."""
        factors, pairs = self.factors, self.cos.shape[-1]
        last = x[..., x.shape[-1] - 2 * pairs :]
        if factors is None or x.shape[-1] % 2 or not pairs:
            cos, sin = self.cos[:, :, None], (-self.sin if back else self.sin)[:, :, None]
            a, b = last[..., ::2], last[..., 1::2]
            last.copy_(torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2))
            return x
        wide = last if x.dtype == torch.float32 else last.float()
        wide.view(torch.complex64).mul_(factors.conj_physical() if back else factors)
        if wide is not last:
            last.copy_(wide)
        return x
