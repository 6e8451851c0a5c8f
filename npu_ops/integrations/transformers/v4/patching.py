"""What `patch` does to a DeepSeek-V4 decoder."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from npu_ops._core import checks
from npu_ops.formats import mxfp4
from npu_ops.formats.keys import QUANTISED_DTYPES
from npu_ops.integrations.transformers import attachments, families, forwards, limits
from npu_ops.integrations.transformers.v4 import attention, indexer
from npu_ops.integrations.transformers.v4.streams import MXFP4


def patch_layers(decoder: Any, index_dtype: torch.dtype | None) -> None:
    """Replace every layer's attention and indexer, or raise and replace none."""
    config, attentions = decoder.config, families.attentions_of(decoder)
    compressors = [each.compressor for each in attentions if each.compressor is not None]
    indexers = [each.indexer for each in compressors if each.indexer is not None]
    if index_dtype is not None:
        checks.check_dtype("index_dtype", index_dtype, (*QUANTISED_DTYPES, MXFP4))
    if index_dtype == MXFP4 and config.index_head_dim % mxfp4.GROUP:
        expected = f"one whose index_head_dim is a multiple of {mxfp4.GROUP}, for MXFP4"
        checks.refuse("model", expected, config.index_head_dim)
    rope_type = config.rope_parameters["compress"]["rope_type"]
    if "dynamic" in rope_type or rope_type == "longrope":
        checks.refuse("model", "one whose compressors' rope is the same at every length", rope_type)
    for module in attentions + indexers:
        attachments.check_own_forward(module)
    limits.check_attention_function(decoder)

    for module in attentions:
        forwards.replace(module, partial(_attend, index_dtype))
    for module in indexers:
        forwards.replace(module, indexer.forward)


def decode(decoder: Any, **arguments: Any) -> Any:
    return forwards.original(decoder, **arguments | _masks(decoder.config, arguments))


def _attend(index_dtype: torch.dtype | None, *given: Any, **named: Any) -> Any:
    return attention.forward(index_dtype, *given, **named)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _masks(config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Give the layers only the counts of real tokens. The stock mask has an entry for each pair."""
    mask, cache, positions = map(arguments.get, ("attention_mask", "cache", "position_ids"))
    tokens = arguments.get("inputs_embeds")
    tokens = arguments.get("input_ids") if tokens is None else tokens
    if isinstance(mask, dict) or tokens is None:
        return {}
    if not arguments.get("is_causal", getattr(config, "is_causal", True)):
        checks.refuse("is_causal", "True, since the model is patched", False)
    limits.check_not_packed(arguments)
    if mask is None:
        return {"attention_mask": {"sliding_attention": None}}

    rows, first = len(tokens), 0 if cache is None else cache.get_seq_length()
    end = first + tokens.shape[1]
    if mask.ndim != 2 or len(mask) != rows or mask.shape[1] < end:
        checks.refuse("attention_mask", f"shape [{rows}, {end}]", list(mask.shape))
    # A2 and A3 sum int64 on their slow AI CPU.
    counts = pad(mask[:, :end].to(tokens.device, torch.bool).cumsum(1, dtype=torch.int32), (1, 0))
    changes: dict[str, Any] = {"attention_mask": {"sliding_attention": None, "compression": counts}}
    if positions is None and set(config.layer_types) == {"sliding_attention"}:  # as stock has it
        changes["position_ids"] = torch.arange(first, end, device=tokens.device)[None]
    return changes
