"""LatentCache: the paged latents and index keys of a patched model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache import PagedCache
from npu_ops.cache.layout import FilePath
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.integrations.transformers import attachments, families
from npu_ops.integrations.transformers.padding import Padding, read_mask
from npu_ops.integrations.transformers.pooled_cache import PooledCache

T = TypeVar("T")


class Pass(NamedTuple):
    """What the layers on one device share during a forward pass."""

    first: int  # the position of its first token
    table: Tensor
    slots: Tensor  # [batch, new tokens]
    padding: Padding

    def paging(self, tokens: slice) -> dict[str, Any]:
        """Return the ops' arguments for a history that ends with these new tokens."""
        key_lens = self.table.new_full((len(self.table),), self.first + tokens.stop)
        return {"block_table": self.table, "key_lens": key_lens}


class LayerPages(NamedTuple):
    latent: Tensor
    rope: Tensor
    index_key: Tensor | None  # None in a layer that shares another's selection
    index_scale: Tensor | None


class Scratch:
    """State that lasts for one forward pass."""

    def __init__(self) -> None:
        self.passes: dict[torch.device, Pass] = {}
        self.filling: tuple[Pass, LayerPages] | None = None
        self.own_selection: Tensor | None = None  # the latest that no hook could have edited

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()


class LatentCache(PooledCache):
    """A patched model's latents and index keys. The model makes one itself if it is given none.

    Args:
        model: A model that `patch` has changed. Each layer's pages go on that layer's device.
        page_size, memory_budget, spill_dir: As for `PagedCache`. The budget is for all layers.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
    ) -> None:
        decoder, index_dtype = families.patched_decoder(model, type(self))
        attentions = families.attentions_of(decoder)
        devices = [
            attachments.device_of(attention.kv_a_layernorm, attention, layer, decoder)
            for attention, layer in zip(attentions, decoder.layers, strict=False)
        ]
        options = {"page_size": page_size, "memory_budget": memory_budget, "spill_dir": spill_dir}
        self._start(attentions, devices, index_dtype, **options)

    @classmethod
    def _for_one_call(
        cls, attention: Any, device: torch.device, index_dtype: torch.dtype | None
    ) -> "LatentCache":
        cache = cls.__new__(cls)
        cache._start([attention], [device], index_dtype)
        return cache

    def _start(
        self,
        attentions: Sequence[Any],
        devices: Sequence[torch.device],
        index_dtype: torch.dtype | None,
        **options: Any,
    ) -> None:
        streams, places = {}, {}
        for layer, (attention, device) in enumerate(zip(attentions, devices, strict=True)):
            for name, stream in _streams_of(attention, device, index_dtype).items():
                streams[f"{name}.{layer}"], places[f"{name}.{layer}"] = stream, device
        pool = PagedCache(streams, **options)
        pool._place(places)
        pool._describe({"kind": "LatentCache"})
        super().__init__(pool, len(attentions))
        self._scratch = Scratch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _scratch=Scratch())

    def update(self, *arguments: Any, **options: Any) -> NoReturn:
        checks.refuse("model", "one that `patch` has changed, for a LatentCache", "a stock one")

    def update_compressed_states(self, *arguments: Any, **options: Any) -> NoReturn:
        checks.refuse("indexer", "the one that `patch` changed", "a stock one: patch it again")

    def _fill(
        self,
        layer: int,
        mask: Tensor | None,
        hidden: Tensor,
        write: Callable[[Pass, LayerPages], T],
    ) -> T:
        checks.check_between("layer_idx", layer, 0, len(self.layers) - 1)
        rows, tokens, _ = hidden.shape
        if not self._steps.under_way:
            self._scratch = Scratch()

        def write_from(first: int) -> T:
            scratch, streams = self._scratch, self.pool._storage.pages
            own: list[Any] = [streams.get(f"{name}.{layer}") for name in LayerPages._fields]
            pages = LayerPages(*own)
            if (device := pages.latent.device) != hidden.device:
                expected = (
                    f"one made with the model where it is now: layer {layer} on {hidden.device}"
                )
                checks.refuse("cache", expected, f"one with that layer on {device}")
            if device not in scratch.passes:
                table, size = self.pool.block_table(range(rows)).to(device), self.pool.page_size
                new = torch.arange(first, first + tokens, device=device)
                slots = table[:, new // size].long() * size + new % size
                padding = read_mask(None if mask is None else mask.to(device), rows, first, tokens)
                scratch.passes[device] = Pass(first, table, slots, padding)
            try:
                scratch.filling = scratch.passes[device], pages
                return write(*scratch.filling)
            finally:
                scratch.filling = None

        return self._steps.fill(layer, rows, tokens, write_from)


def _streams_of(
    attention: Any, device: torch.device, index_dtype: torch.dtype | None
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    dtype = next(attention.kv_a_layernorm.parameters()).dtype
    checks.check_dtype("model", dtype, FLOAT_DTYPES)
    streams: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "latent": ((1, attention.kv_lora_rank), dtype),
        "rope": ((1, attention.qk_rope_head_dim), dtype),
    }
    if attention.indexer is not None:
        streams["index_key"] = (1, attention.indexer.head_dim), index_dtype or dtype
        if index_dtype is not None:
            for_vendor = device.type == "npu" and index_dtype == torch.int8  # it takes no other
            streams["index_scale"] = (1,), torch.float16 if for_vendor else torch.float32
    return streams
