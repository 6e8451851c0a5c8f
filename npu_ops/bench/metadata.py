"""Decoder metadata against vectorised PyTorch, and masks against a plain fill."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import npu_ops
from npu_ops import DecoderInfo
from npu_ops.bench.results import Figure, Result, against_fastest
from npu_ops.bench.timing import Work, best_times

_REQUESTS = (1, 64, 1024)
_MAX_Q_LEN, _MAX_ENCODER_LEN = 128, 512
_DIM, _BASE, _SCALE, _POSITIONS = 128, 10000.0, 2.0, 256
_EXPONENTS = -torch.arange(0, _DIM, 2) / _DIM
ROTARY: dict[str, Any] = {"scaling": "dynamic", "scale": _SCALE, "max_positions": _POSITIONS}
_CONFIG = npu_ops.RotaryConfig(_DIM, **ROTARY)


def batch(requests: int, seed: int = 0) -> tuple[Tensor, Tensor, int, int]:
    """Return random q_lens and kv_lens, and their sums."""
    generator = torch.Generator().manual_seed(seed)
    q_lens, kv_lens = (
        torch.randint(1, most + 1, (requests,), generator=generator, dtype=torch.int32)
        for most in (_MAX_Q_LEN, _MAX_ENCODER_LEN)
    )
    return q_lens, kv_lens, int(q_lens.sum()), int(kv_lens.sum())


def ours(q_lens: Tensor, kv_lens: Tensor, tokens: int, encoder_tokens: int) -> DecoderInfo:
    return npu_ops.build_decoder_info(
        q_lens,
        kv_lens,
        max_q_len=_MAX_Q_LEN,
        max_encoder_len=_MAX_ENCODER_LEN,
        num_tokens=tokens,
        num_encoder_tokens=encoder_tokens,
        rotary=_CONFIG,
        backend="cpu",
    )


def baseline_inv_freq(kv_lens: Tensor) -> Tensor:
    stretch = (kv_lens * (_SCALE / _POSITIONS)).sub_(_SCALE - 1).clamp_(min=1)
    log_base = stretch.pow_(_DIM / (_DIM - 2)).mul_(_BASE).log_()
    return torch.outer(log_base, _EXPONENTS).exp_()  # several times faster than pow


def baseline(q_lens: Tensor, kv_lens: Tensor, tokens: int, encoder_tokens: int) -> DecoderInfo:
    lengths = torch.stack([q_lens, kv_lens, (q_lens + 127) & -128])
    q_offsets, kv_offsets, packed_rows = pad(lengths, (1, 0)).cumsum_(1)
    request = torch.repeat_interleave(q_lens, output_size=tokens)
    start = q_offsets.index_select(0, request)
    encoder_starts = torch.arange(
        0, len(q_lens) * _MAX_ENCODER_LEN, _MAX_ENCODER_LEN, dtype=torch.int32
    )
    encoder_padding = encoder_starts.sub_(kv_offsets[:-1])
    return DecoderInfo(
        q_offsets,
        kv_offsets,
        packed_rows,
        (request * _MAX_Q_LEN).sub_(start),
        encoder_padding.repeat_interleave(kv_lens, output_size=encoder_tokens),
        _MAX_Q_LEN - q_lens,
        torch.stack([request, torch.arange(tokens, dtype=torch.int32).sub_(start)], 1),
        inv_freq=baseline_inv_freq(kv_lens),
    )


def _compare(work: str, mine: Work, other: Work, target: float | None, seconds: float) -> Result:
    times = best_times({"ours": mine, "vectorised PyTorch": other}, seconds)
    return against_fastest(work, times, ["vectorised PyTorch"], target)


def info_suite(seconds: float) -> Iterator[Result]:
    for requests in _REQUESTS:
        given = batch(requests)
        work = f"B = {requests}, {given[2]} + {given[3]} tokens"
        yield _compare(work, partial(ours, *given), partial(baseline, *given), 3, seconds)
    # More shapes than there are kept launches, so that each call takes the whole path.
    batches = list({each[2:]: each for each in (batch(64, seed) for seed in range(1000))}.values())
    mine, other = cycle(batches), cycle(batches)
    work = "B = 64, new token counts on each call"
    yield _compare(work, lambda: ours(*next(mine)), lambda: baseline(*next(other)), None, seconds)


def rotary_suite(seconds: float) -> Iterator[Result]:
    for requests in _REQUESTS:
        kv_lens = batch(requests)[1]
        mine = partial(npu_ops.rotary_inv_freq, kv_lens, _DIM, **ROTARY, backend="cpu")
        work = f"dynamic, B = {requests}"
        yield _compare(work, mine, partial(baseline_inv_freq, kv_lens), None, seconds)


def mask_suite(seconds: float) -> Iterator[Result]:
    shape = 16, 2048, 2048
    q_lens = torch.full(shape[:1], shape[1])
    for dtype in (torch.bool, torch.bfloat16, torch.float32):
        out = torch.zeros(shape, dtype=dtype)
        build = partial(npu_ops.build_attention_mask, q_lens, dtype=dtype, backend="cpu")
        pairs: dict[str, tuple[Work, Work]] = {
            "new": (build, partial(torch.ones, shape, dtype=dtype)),
            "into out": (partial(build, out=out), partial(out.fill_, 1)),
        }
        for where, (mine, fill) in pairs.items():
            times = best_times({"ours": mine, "fill": fill}, seconds)
            figure = Figure("time_ratio", times["ours"] / times["fill"], 2)
            work = f"causal {list(shape)}, {str(dtype).removeprefix('torch.')}, {where}"
            yield Result(work, [figure], times["ours"], "fill", times["fill"])


SUITES: dict[str, Callable[[float], Iterator[Result]]] = {
    "build_decoder_info": info_suite,
    "build_attention_mask": mask_suite,
    "rotary_inv_freq": rotary_suite,
}
