"""ModelCache: a paged, quantised transformers Cache for ordinary decoders."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache import PagedCache, kv_format
from npu_ops.cache.kv_format import SIDES
from npu_ops.cache.layout import FilePath
from npu_ops.integrations.transformers import families
from npu_ops.integrations.transformers.cached_shapes import cached_by
from npu_ops.integrations.transformers.pooled_cache import PooledCache


class ModelCache(PooledCache):
    """A paged, quantised Cache for a decoder whose layers cache plain keys and values.

    Each layer's attention gets its history decoded, so this saves memory and not time.

    Args:
        model: It is run once, on one token, to find each layer's shapes and device.
        key_mode, value_mode: As for `KVCache`.
        page_size, memory_budget, spill_dir: As for `PagedCache`. The budget is for all layers.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        key_mode: str = "none",
        value_mode: str = "none",
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
    ) -> None:
        inner = families.unwrapped(model)
        layers = cached_by(inner)
        cached = {
            f"{side}.{layer}": (side, each)
            for layer, sides in enumerate(layers)
            for side, each in zip(SIDES, sides, strict=True)
        }
        self._formats = {
            name: kv_format.as_format(each.heads, each.head_dim, inner.dtype, key_mode, value_mode)
            for name, (_, each) in cached.items()
        }
        pool = PagedCache(
            {name: self._formats[name].stream(side) for name, (side, _) in cached.items()},
            page_size=page_size,
            memory_budget=memory_budget,
            spill_dir=spill_dir,
        )
        pool._place({name: each.device for name, (_, each) in cached.items()})
        pool._describe({"kind": "ModelCache", **self._formats["key.0"].as_json()})
        super().__init__(pool, len(layers))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_format" in state:  # old pickles have one for all layers
            self._formats = dict.fromkeys(self.pool._layout.streams, state["_format"])

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *rest: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Add a layer's [batch, heads, n, head_dim], and return its whole history likewise."""
        checks.check_rank("key_states", key_states, 4, "[batch, heads, n, head_dim]")
        checks.check_between("layer_idx", layer_idx, 0, len(self.layers) - 1)
        rows, _, tokens, _ = key_states.shape

        def write_from(first: int) -> tuple[Tensor, Tensor]:
            key = self._add("key", layer_idx, key_states, rows, first, tokens)
            return key, self._add("value", layer_idx, value_states, rows, first, tokens)

        return self._steps.fill(layer_idx, rows, tokens, write_from)

    def _add(
        self, side: str, layer: int, states: Tensor, rows: int, first: int, tokens: int
    ) -> Tensor:
        pool, form = self.pool, self._formats[name := f"{side}.{layer}"]
        shape = (rows, form.num_kv_heads, tokens, form.head_dim)
        device = pool._storage.devices[name]
        checks.check_tensor(f"{side}_states", states, shape, checks.WIDE_FLOAT_DTYPES, device)
        # Contiguous, as transformers' own caches return it: some models take views of it.
        history = states.new_empty(rows, form.num_kv_heads, first + tokens, form.head_dim)
        for seq, new in enumerate(states.transpose(1, 2)):
            pool._write(seq, first, tokens, {name: form.encode(side, new, None)})
            stored = pool._read(seq, 0, first + tokens, [name])[name]
            history[seq] = form.decode(side, stored, None).transpose(0, 1)
        return history
