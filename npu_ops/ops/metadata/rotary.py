"""rotary_inv_freq."""

from typing import Any

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.ops.metadata import lengths as decoder_lengths
from npu_ops.ops.metadata import rotary_config
from npu_ops.ops.metadata.calls import DecoderCall, DecoderInfo, RotaryRule
from npu_ops.ops.metadata.rotary_config import RotaryConfig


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
    **parameters: Any,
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
        if name not in _PARAMETERS:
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
    lengths = checks.as_tensor("kv_lens", checks.as_integers("kv_lens", kv_lens, cache))
    inv_freq: Tensor = _op(lengths, *config._rule, cache, dispatch.as_backend_name(backend))
    return inv_freq


def _inv_freq(run: Run, kv_lens: Tensor, *arguments: Any) -> Tensor:
    *numbers, cache, backend = arguments
    rule, device = RotaryRule(*numbers), kv_lens.device
    decoder_lengths.check_lengths("kv_lens", kv_lens, device)
    cache = rotary_config.cache_in_use(rule, cache, device)

    inv_freq = kv_lens.new_empty((kv_lens.shape[0], rule.dim // 2), dtype=torch.float32)
    outputs = DecoderInfo(inv_freq=inv_freq)
    call = DecoderCall(outputs, device, kv_lens=kv_lens, rotary=rule, inv_freq_cache=cache)
    run("rotary_inv_freq", call, backend)
    return inv_freq


_PARAMETERS = frozenset(name for name in RotaryConfig.__annotations__ if name[0] != "_")
_op = library.register(
    "rotary_inv_freq",
    f"Tensor kv_lens, {rotary_config.SCHEMA}, str? backend=None",
    "Tensor",
    _inv_freq,
)
