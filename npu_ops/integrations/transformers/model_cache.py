"""ModelCache."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from npu_ops import checks
from npu_ops.cache import PagedCache, kv_format
from npu_ops.cache.kv_format import SIDES
from npu_ops.cache.layout import FilePath
from npu_ops.integrations.transformers.pooled_cache import PooledCache

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class ModelCache(PooledCache):
    """A paged, quantised Cache for a decoder whose layers cache plain keys and values.

    Each layer's attention gets its history decoded, so this saves memory and not time.

    Args:
        model: Gives the shapes, dtype and device.
        key_mode, value_mode: As for `KVCache`.
        page_size, memory_budget, spill_dir: As for `PagedCache`. The budget is for all layers.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        key_mode: str = "none",
        value_mode: str = "none",
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
    ) -> None:
        layers, heads, head_dim = _shape_of(checks.as_instance("model", model, PreTrainedModel))
        form = self._format = kv_format.as_format(
            heads, head_dim, model.dtype, key_mode, value_mode
        )
        pool = PagedCache(
            {f"{side}.{layer}": form.stream(side) for layer in range(layers) for side in SIDES},
            page_size=page_size,
            memory_budget=memory_budget,
            spill_dir=spill_dir,
            device=model.device,
        )
        pool._describe({"kind": "ModelCache", **form.as_json()})
        super().__init__(pool, layers)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *rest: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Add a layer's [batch, heads, n, head_dim], and return its whole history likewise."""
        checks.check_rank("key_states", key_states, 4, "[batch, heads, n, head_dim]")
        checks.check_between("layer_idx", layer_idx, 0, len(self.layers) - 1)
        with self._steps.filling(layer_idx, len(key_states), key_states.shape[2]) as first:
            key = self._add("key", layer_idx, key_states, key_states.shape, first)
            return key, self._add("value", layer_idx, value_states, key_states.shape, first)

    def _add(self, side: str, layer: int, states: Tensor, like: torch.Size, first: int) -> Tensor:
        form, pool, name = self._format, self.pool, f"{side}.{layer}"
        rows, _, tokens, _ = like
        shape = rows, form.num_kv_heads, tokens, form.head_dim
        checks.check_tensor(f"{side}_states", states, shape, checks.WIDE_FLOAT_DTYPES, pool.device)
        histories = []
        for seq, new in enumerate(states.transpose(1, 2)):
            pool._write(seq, first, tokens, {name: form.encode(side, new, None)})
            stored = pool._read(seq, 0, first + tokens, [name])[name]
            histories.append(form.decode(side, stored, None))
        stacked = histories[0][None] if rows == 1 else torch.stack(histories)
        return stacked.transpose(1, 2).to(states.dtype)


def _shape_of(model: PreTrainedModel) -> tuple[int, int, int]:
    config = model.config.get_text_config(decoder=True)
    unusual = (
        model.config.is_encoder_decoder
        or not hasattr(config, "num_attention_heads")
        or not set(getattr(config, "layer_types", None) or ()) <= _LAYER_TYPES
        or getattr(config, "kv_lora_rank", None)
        or getattr(config, "num_kv_shared_layers", None)
    )
    if unusual:
        expected = "a decoder whose every layer caches plain keys and values"
        checks.refuse("model", expected, type(model).__name__)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, width
