"""Each request's rotary frequencies."""

from collections.abc import Iterator
from typing import TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.ops.metadata import lengths, rotary_config
from npu_ops.ops.metadata.calls import DecoderCall, DecoderInfo
from npu_ops.ops.metadata.rotary_config import RotaryConfig


class _Parameters(TypedDict, total=False):
    factor: float | None
    original_max_position_embeddings: int | None
    beta_fast: float
    beta_slow: float
    truncate: bool
    mscale: float | None
    mscale_all_dim: float | None
    attention_factor: float | None
    low_freq_factor: float
    high_freq_factor: float


def rotary_inv_freq(
    kv_lens: Integers,
    dim: int,
    *,
    base: float = 10000.0,
    scaling: str = "none",
    scale: float = 1.0,
    max_positions: int | None = None,
    cache: Tensor | None = None,
    backend: str | None = None,
    **parameters: Unpack[_Parameters],
) -> Tensor:
    """Return each request's rotary frequencies, in radians a token.

    Args:
        kv_lens: [B]: each request's cached and new tokens. Only dynamic scaling depends on them.
        dim, base, scaling, scale, max_positions, cache: As in `RotaryConfig`.
        backend: Forces a back end.
        **parameters: YaRN's and llama3's, as in `RotaryConfig`.

    Returns:
        float32 [B, dim / 2].

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    for name in parameters:
        if name not in _Parameters.__annotations__:
            checks.refuse("keyword", "a field of RotaryConfig", repr(name))
    config = RotaryConfig(
        dim,
        base=base,
        scaling=scaling,
        scale=scale,
        max_positions=max_positions,
        cache=cache,
        **parameters,
    )
    keys = checks.as_integers("kv_lens", kv_lens, cache)
    backend = dispatch.as_backend_name(backend)
    return _rotary_inv_freq(keys, *config._rule, cache, backend=backend)


def _prepare(args: Arguments, outputs: Outputs) -> DecoderCall:
    kv_lens, device = args.kv_lens, args.kv_lens.device
    lengths.check_lengths("kv_lens", kv_lens, device)
    rule, cache = rotary_config.rule_and_cache(args, device)
    inv_freq = outputs.allocate("inv_freq", (kv_lens.shape[0], rule.dim // 2), torch.float32)
    out = DecoderInfo(inv_freq=inv_freq)
    return DecoderCall(out, device, kv_lens=kv_lens, rotary=rule, inv_freq_cache=cache)


@op(_prepare, internal=True)
def _rotary_inv_freq(
    kv_lens: Tensor,
    dim: int,
    base: float,
    scaling: str,
    scale: float,
    positions: int,
    slow_turns: float,
    fast_turns: float,
    truncate: bool,
    cache: Tensor | None,
    backend: str | None = None,
) -> Tensor:
    """The registered op, on the fields of a RotaryRule."""


@samples(rotary_inv_freq, tolerance=5e-6)  # enough for a device that has no float64
def _samples(sampler: Sampler) -> Iterator[Sample]:
    sample = {"kv_lens": lengths.sample_lengths(sampler)["kv_lens"], "base": 1e4, "scale": 4.0}
    sample |= {"dim": sampler.size(64, multiple=2), "max_positions": sampler.size(128)}
    return (sample | {"scaling": each} for each in ("linear", "dynamic", "yarn", "llama3"))
