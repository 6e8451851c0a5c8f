"""Layers that have no indexer, and attend to a sliding window or to every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_compression_mask

from npu_ops.integrations.transformers import forwards, limits
from npu_ops.integrations.transformers.padding import Padding


def decode(decoder: Any, **arguments: Any) -> Any:
    mask = _masks(decoder.config, arguments)
    return forwards.original(decoder, **arguments | {"attention_mask": mask})


def _masks(config: Any, arguments: dict[str, Any]) -> Any:
    """Give every type of layer the indexed layers' mask. Their own has an entry for each pair."""
    mask, cache = arguments.get("attention_mask"), arguments.get("cache")
    tokens = arguments.get("inputs_embeds")
    tokens = arguments.get("input_ids") if tokens is None else tokens
    if isinstance(mask, dict) or tokens is None:
        return mask
    limits.check_not_packed(arguments)
    counts = create_compression_mask(config, tokens, mask, cache, layer_idx=0)
    return dict.fromkeys(config.layer_types, counts)


def select(window: int, first: int, hidden: Tensor, padding: Padding) -> Tensor:
    """Return [batch, tokens, 1, k]: the real tokens among the last `window` that each one sees."""
    (rows, tokens, _), (ranges, holes) = hidden.shape, padding
    width = min(window, first + tokens)
    run = torch.arange(first + 1 - width, first + tokens, dtype=torch.int32, device=hidden.device)
    positions = run.clamp_(min=-1).unfold(0, width, 1).expand(rows, -1, -1)
    if ranges is not None:
        unseen = (positions < ranges[..., :1]) | (positions >= ranges[..., 1:])
        if holes is not None:
            unseen |= holes[:, positions[0].clamp(min=0)]
        positions = positions.masked_fill(unseen, -1)
    return positions.contiguous()[:, :, None]
