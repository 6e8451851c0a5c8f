"""LatentCache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from npu_ops import checks
from npu_ops.cache import PagedCache
from npu_ops.cache.layout import FilePath
from npu_ops.cache_modes import DTYPES
from npu_ops.integrations.transformers import families
from npu_ops.integrations.transformers.padding import Padding, read_mask
from npu_ops.integrations.transformers.pooled_cache import PooledCache


class Pass(NamedTuple):
    """What the layers of one forward pass share."""

    first: int  # the position of its first token
    table: Tensor
    slots: Tensor  # [batch, new tokens]
    padding: Padding


class LayerPages(NamedTuple):
    latent: Tensor
    rope: Tensor
    index_key: Tensor | None  # None in a layer that shares another's selection
    index_scale: Tensor | None


class LatentCache(PooledCache):
    """A patched model's latents and index keys. The model makes one itself if it is given none.

    Args:
        model: A model that `patch` has changed.
        page_size, memory_budget, spill_dir: As for `PagedCache`. The budget is for all layers.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
    ) -> None:
        families.family_of(model)
        if (applied := families.patch_on(model)) is None:
            checks.refuse("model", "one that `patch` has changed", "one that it has not")
        options = {"page_size": page_size, "memory_budget": memory_budget, "spill_dir": spill_dir}
        self._start(families.attentions_of(model), applied.index_dtype, **options)

    @classmethod
    def _for_one_call(cls, attention: Any, index_dtype: torch.dtype | None) -> "LatentCache":
        cache = cls.__new__(cls)
        cache._start([attention], index_dtype)
        return cache

    def _start(
        self, attentions: Sequence[Any], index_dtype: torch.dtype | None, **options: Any
    ) -> None:
        dtype, device = _kind_of(attentions)
        scale_dtype = torch.float32
        if device.type == "npu" and index_dtype == torch.int8:
            scale_dtype = torch.float16  # the vendor's indexer takes no other
        streams: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for layer, attention in enumerate(attentions):
            streams[f"latent.{layer}"] = (1, attention.kv_lora_rank), dtype
            streams[f"rope.{layer}"] = (1, attention.qk_rope_head_dim), dtype
            if attention.indexer is not None:
                streams[f"index_key.{layer}"] = (
                    (1, attention.indexer.head_dim),
                    index_dtype or dtype,
                )
                if index_dtype is not None:
                    streams[f"index_scale.{layer}"] = (1,), scale_dtype
        pool = PagedCache(streams, device=device, **options)
        pool._describe({"kind": "LatentCache"})
        super().__init__(pool, len(attentions))
        self._pass: Pass | None = None

    def update(self, *arguments: Any, **options: Any) -> NoReturn:
        checks.refuse("model", "one that `patch` has changed, for a LatentCache", "a stock one")

    @contextmanager
    def _filling(
        self, layer: int, mask: Tensor | None, rows: int, tokens: int
    ) -> Iterator[tuple[Pass, LayerPages]]:
        checks.check_between("layer_idx", layer, 0, len(self.layers) - 1)
        is_first = not self._steps.under_way
        with self._steps.filling(layer, rows, tokens) as first:
            pool = self.pool
            if is_first or self._pass is None:
                table, size = pool.block_table(range(rows)), pool.page_size
                new = torch.arange(first, first + tokens, device=pool.device)
                slots = table[:, new // size].long() * size + new % size
                self._pass = Pass(first, table, slots, read_mask(mask, rows, first, tokens))
            pages: Any = pool._storage.pages
            yield self._pass, LayerPages(*(pages.get(f"{x}.{layer}") for x in LayerPages._fields))


def _kind_of(attentions: Sequence[Any]) -> tuple[torch.dtype, torch.device]:
    weights = [attention.kv_a_layernorm.weight for attention in attentions]
    if len(devices := {str(weight.device) for weight in weights}) > 1:
        checks.refuse("model", "one on a single device", sorted(devices))
    checks.check_dtype("model", weights[0].dtype, DTYPES)
    return weights[0].dtype, weights[0].device
