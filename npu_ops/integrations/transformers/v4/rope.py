"""V4's rope, which turns a row's last channels in adjacent pairs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    turns: Tensor  # float32 [batch or 1, tokens, 1, pairs, 2]: each pair's cosine and sine

    @staticmethod
    def of(cos: Tensor, sin: Tensor) -> "Rope":
        """transformers repeats each pair's entry."""
        return Rope(torch.stack([cos[:, :, None, ::2], sin[:, :, None, ::2]], -1).float())

    def turn_(self, x: Tensor, back: bool = False) -> Tensor:
        """Turn a contiguous [batch, tokens, heads, D] in place."""
        turns, width = self.turns, 2 * self.turns.shape[-2]
        pairs = x.narrow(-1, x.shape[-1] - width, width).unflatten(-1, turns.shape[-2:])
        if x.is_cpu and x.shape[-1] % 2 == 0:  # in one op; an NPU has no complex numbers
            by, wide = torch.view_as_complex(turns), pairs.float()
            torch.view_as_complex(wide).mul_(by.conj() if back else by)
            if wide is not pairs:
                pairs.copy_(wide)
            return x
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        sin = -sin if back else sin
        pairs.copy_(torch.stack([a * cos - b * sin, b * cos + a * sin], -1))
        return x
