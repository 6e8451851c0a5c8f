"""DeepSeek-V4's compressor, against the faster of eager and compiled PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import npu_ops
from npu_ops.bench.results import Result
from npu_ops.bench.writers import against_formulas

_PAIRS, _PAGE_SIZE, _SEEN = 32, 128, 4096  # the last is the tokens before the call
_KINDS = {"ratio 4": (512, 4, 2), "ratio 128": (512, 128, 1), "index keys": (128, 4, 2)}


class Problem(NamedTuple):
    """`tail` holds the values and biased logits of the last whole group and the unfinished one."""

    values: Tensor  # [tokens, series * width]
    logits: Tensor
    bias: Tensor
    gain: Tensor
    inv_freq: Tensor
    tail: Tensor  # [2, series * ratio, series * width]
    cache: Tensor  # [entries, width]


def problem(width: int, ratio: int, series: int, tokens: int, dtype: torch.dtype) -> Problem:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    channels, inv_freq = series * width, 160000.0 ** (-torch.arange(_PAIRS) / _PAIRS)
    values, logits = (normal(tokens, channels).to(dtype) for _ in range(2))
    parameters = normal(ratio, channels), normal(width), inv_freq
    cache = torch.zeros(2 * _SEEN, width, dtype=torch.bfloat16)
    return Problem(values, logits, *parameters, normal(2, series * ratio, channels), cache)


def _pool(*halves: tuple[Tensor, Tensor]) -> Tensor:
    """Each is values and logits, [entries, ratio, width]. Joining two would cost a copy."""
    if len(halves) == 1:
        [(values, logits)] = halves
        return (values * logits.softmax(1)).sum(1)
    (early, early_logits), (late, late_logits) = halves
    peak = torch.maximum(early_logits.amax(1, True), late_logits.amax(1, True))
    first, second = (early_logits - peak).exp(), (late_logits - peak).exp()
    return (early * first + late * second).sum(1) / (first + second).sum(1)


def _write_entries(given: Problem, x: Tensor, first: int) -> None:
    count, ratio = len(x), len(given.bias)
    x = x * (x.square().mean(-1, True) + 1e-6).rsqrt() * given.gain
    angles = (torch.arange(first, first + count, device=x.device) * ratio)[:, None] * given.inv_freq
    cos, sin, a, b = angles.cos(), angles.sin(), x[:, -2 * _PAIRS :: 2], x[:, 1 - 2 * _PAIRS :: 2]
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)
    given.cache[first : first + count] = torch.cat([x[:, : -2 * _PAIRS], rotated], 1)


def step_formula(position: int, given: Problem) -> None:
    """One token. It skips checks and pages, and knows on the host whether an entry is finished."""
    (ratio, channels), width, tail = given.bias.shape, len(given.gain), given.tail
    place = position % ratio
    tail[0, place - ratio] = given.values[0]
    tail[1, place - ratio] = given.logits[0] + given.bias[place]
    if place == ratio - 1:
        members = tail
        if channels > width:
            members = torch.cat([tail[:, :ratio, :width], tail[:, ratio:, width:]], 1)
            tail[:, :ratio] = tail[:, ratio:]
        _write_entries(given, _pool((members[:1], members[1:])), position // ratio)


def prefill_formula(position: int, given: Problem) -> None:
    """Whole groups of tokens, from the start of a group."""
    (ratio, channels), width, tail = given.bias.shape, len(given.gain), given.tail
    values = given.values.view(-1, ratio, channels)
    logits = given.logits.view(-1, ratio, channels) + given.bias
    if channels == width:
        _write_entries(given, _pool((values, logits)), position // ratio)
        return
    kept = tail[:1, :ratio, :width], tail[1:, :ratio, :width]
    first = _pool(kept, (values[:1, :, width:], logits[:1, :, width:]))
    earlier = values[:-1, :, :width], logits[:-1, :, :width]
    rest = _pool(earlier, (values[1:, :, width:], logits[1:, :, width:]))
    _write_entries(given, torch.cat([first, rest]), position // ratio)
    given.tail[0, :ratio], given.tail[1, :ratio] = values[-1], logits[-1]


def our_arguments(position: int, given: Problem) -> dict[str, Any]:
    """The state has one page for each group, and keeps only those that the formulas do."""
    (ratio, channels), width, end = given.bias.shape, len(given.gain), position + len(given.values)
    series = channels // width
    state = torch.zeros(1 + 2 * series, ratio, 2 * channels)
    state[1 : 1 + series] = given.tail.transpose(0, 1).reshape(series, ratio, -1)
    table = torch.zeros(1, -(-end // ratio), dtype=torch.int32)
    table[0, -series:] = torch.arange(1 + series, 1 + 2 * series)
    table[0, position // ratio + 1 - series :][:series] = torch.arange(1, 1 + series)
    cache = given.cache.view(-1, _PAGE_SIZE, 1, width)
    return {
        "cache": cache,
        "state": state,
        "values": given.values[None],
        "logits": given.logits[None],
        "position_bias": given.bias,
        "norm_weight": given.gain,
        "inv_freq": given.inv_freq,
        "block_table": torch.arange(len(cache))[None],
        "state_table": table,
        "key_lens": torch.tensor([end]),
    }


def cases() -> Iterator[tuple[str, int, Problem]]:
    """Yield a description, the first new token's position, and the tensors."""
    for name, (width, ratio, series) in _KINDS.items():
        one = problem(width, ratio, series, 1, torch.bfloat16)
        yield f"{name}, 1 token that finishes an entry", _SEEN - 1, one
        yield f"{name}, 1 token that does not", _SEEN + 1, one
        yield f"{name}, 4096 tokens", _SEEN, problem(width, ratio, series, 4096, torch.bfloat16)


def suite(seconds: float) -> Iterator[Result]:
    for work, position, given in cases():
        ours = partial(npu_ops.compress, **our_arguments(position, given))
        formula = step_formula if len(given.values) == 1 else prefill_formula
        yield against_formulas(work, ours, {"": partial(formula, position, given)}, (), 2, seconds)
