"""Rotary frequencies: one for each pair of channels, in radians a token."""

import math

import torch
from torch import Tensor

from npu_ops.ops.metadata.calls import RotaryRule


def _pairs(rule: RotaryRule, device: torch.device) -> Tensor:
    has_float64 = device.type in ("cpu", "cuda")
    dtype = torch.float64 if has_float64 else torch.float32
    return torch.arange(rule.dim // 2, dtype=dtype, device=device)


def _yarn_share(rule: RotaryRule, pair: Tensor) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        logarithm = math.log(rule.positions / (2 * math.pi)) - math.log(turns)
        return rule.dim * logarithm / (2 * math.log(rule.base))

    first, last = pair_that_makes(rule.fast_turns), pair_that_makes(rule.slow_turns)
    if rule.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0.0), min(last, rule.dim - 1.0)
    return (pair - first) / (last - first or 0.001)


def fixed_frequencies(rule: RotaryRule, device: torch.device) -> Tensor:
    """Return [dim / 2]: the part that does not depend on a request's length."""
    pair = _pairs(rule, device)
    plain = rule.base ** (-2 * pair / rule.dim)
    if rule.scaling == "linear":
        return plain / rule.scale
    # These two slow the slow pairs by `scale`, keep the fast ones, and blend those between.
    if rule.scaling == "yarn":
        slowed = _yarn_share(rule, pair).clamp(0, 1)
    elif rule.scaling == "llama3":
        turns = plain * (rule.positions / (2 * math.pi))
        slowed = ((rule.fast_turns - turns) / (rule.fast_turns - rule.slow_turns)).clamp(0, 1)
    else:
        return plain
    return plain * (1 - slowed) + plain / rule.scale * slowed


def inv_freq(rule: RotaryRule, kv_lens: Tensor, cache: Tensor | None) -> Tensor:
    """Return frequencies that broadcast to [B, dim / 2]."""
    if cache is not None:
        return cache
    fixed = fixed_frequencies(rule, kv_lens.device)
    if rule.scaling != "dynamic" or rule.dim <= 2:
        return fixed
    # The base grows by stretch ** (dim / (dim - 2)).
    excess = (kv_lens - rule.positions).clamp(min=0).to(fixed.dtype)
    stretch = 1 + rule.scale * excess[:, None] / rule.positions
    return fixed * stretch ** (-2 * _pairs(rule, kv_lens.device) / (rule.dim - 2))
