"""transformers' attention mask, as the keys that each new token may select."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks


class Padding(NamedTuple):
    key_ranges: Tensor | None = None  # [batch, new tokens, 2]; None if nothing is padding
    holes: Tensor | None = None  # [batch, all tokens]; only if padding lies between real tokens

    def of(self, tokens: slice) -> "Padding":
        ranges = self.key_ranges
        return self if ranges is None else self._replace(key_ranges=ranges[:, tokens])


def read_mask(counts: Tensor | None, rows: int, first: int, tokens: int) -> Padding:
    """`counts[b, p]` is the number of real tokens before position p."""
    if counts is None:
        return Padding()
    length = first + tokens
    if counts.ndim == 1:
        checks.refuse("attention_mask", "a padded batch", "packed sequences (cu_seq_lens_q)")
    checks.check_tensor(
        "attention_mask", counts, (rows, length + 1), checks.INDEX_DTYPES, counts.device
    )
    if counts[:, -1].tolist() == [length] * rows:
        return Padding()
    real = counts[:, -1:]
    if counts.device.type == "npu":  # every chip searches on its slow AI CPU
        start = (counts == 0).sum(1, keepdim=True) - 1
    else:
        start = torch.searchsorted(counts.contiguous(), torch.ones_like(real)) - 1
    positions = torch.arange(first, length, device=counts.device)
    end = (positions + 1) * counts[:, first:].diff()  # a token of padding sees nothing
    ranges = torch.stack([start.expand_as(end), end], -1)
    in_one_run = bool((counts.gather(1, start + real) == real).all())
    return Padding(ranges, None if in_one_run else counts.diff() == 0)
