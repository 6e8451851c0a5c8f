"""LatentCache: the paged latents and index keys of a patched model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache import PagedCache
from npu_ops.cache.layout import FilePath
from npu_ops.cache.pool import DEFAULT_ROLLBACK
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.integrations.transformers import attachments, families
from npu_ops.integrations.transformers.padding import Padding, read_mask
from npu_ops.integrations.transformers.pooled_cache import PooledCache

T = TypeVar("T")
_VENDOR_ROPE = 64


class Pass(NamedTuple):
    """What the layers with one device and one window share during a forward pass."""

    first: int  # the position of its first token
    table: Tensor
    key_lens: Tensor  # with the new tokens
    slots: Tensor  # [batch, new tokens]
    padding: Padding

    def of(self, tokens: slice) -> "Pass":
        """Return the pass that adds only these of its tokens, after the ones before them."""
        if tokens.stop - tokens.start == self.slots.shape[1]:
            return self
        key_lens = torch.full_like(self.key_lens, self.first + tokens.stop)
        slots, padding = self.slots[:, tokens], self.padding.of(tokens)
        return Pass(self.first + tokens.start, self.table, key_lens, slots, padding)


class LayerPages(NamedTuple):
    latent: Tensor  # a layer that shares another's has None, until it has looked them up
    rope: Tensor | None
    index_key: Tensor | None  # None in a layer with no indexer
    index_scale: Tensor | None


class Scratch:
    """State that lasts for one forward pass."""

    def __init__(self) -> None:
        self.passes: dict[tuple[torch.device, int | None], Pass] = {}  # by device and window
        self.filling: tuple[Pass, LayerPages] | None = None
        self.own_selection: Tensor | None = None  # the latest that no hook could have edited

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()


class LatentCache(PooledCache):
    """A patched model's latents and index keys. The model makes one itself if it is given none.

    Args:
        model: A model that `patch` has changed. Each layer's pages go on that layer's device.
        page_size, memory_budget, spill_dir: As for `PagedCache`. The budget is for all layers.
        max_rollback: How many tokens `crop` can remove, if some layers have a sliding window.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
        max_rollback: int = DEFAULT_ROLLBACK,
    ) -> None:
        decoder, index_dtype = families.patched_decoder(model, type(self))
        attentions = families.attentions_of(decoder)
        devices = [
            attachments.device_of(_unquantised_part(attention), attention, layer, decoder)
            for attention, layer in zip(attentions, decoder.layers, strict=False)
        ]
        options = {"page_size": page_size, "memory_budget": memory_budget, "spill_dir": spill_dir}
        self._start(attentions, devices, index_dtype, max_rollback=max_rollback, **options)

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
            # A pool needs some stream, which a lone layer that shares everything would not give it.
            has_latents = attention.kv_a_layernorm is not None or layer == 0
            for name, stream in _streams_of(attention, device, index_dtype, has_latents).items():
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
            scratch, groups, device = self._scratch, self.pool._group_of, hidden.device
            names = [f"{name}.{layer}" for name in LayerPages._fields]
            own: list[Any] = [groups[x].storage.pages[x] if x in groups else None for x in names]
            if (place := next((x.device for x in own if x is not None), device)) != device:
                expected = f"one made with the model where it is now: layer {layer} on {device}"
                checks.refuse("cache", expected, f"one with that layer on {place}")
            window = groups[names[0]].kind.window if names[0] in groups else None
            if (kind := (device, window)) not in scratch.passes:
                table = self.pool.block_table(range(rows), names[0] if window else None).to(device)
                table = table.clamp(min=0) if window else table  # no query reads a dropped page
                key_lens = table.new_full((rows,), first + tokens)
                slots = _slots(table, self.pool.page_size, first, tokens)
                padding = read_mask(None if mask is None else mask.to(device), rows, first, tokens)
                scratch.passes[kind] = Pass(first, table, key_lens, slots, padding)
            try:
                scratch.filling = scratch.passes[kind], LayerPages(*own)
                return write(*scratch.filling)
            finally:
                scratch.filling = None

        return self._steps.fill(layer, rows, tokens, write_from)


def _slots(table: Tensor, page_size: int, first: int, tokens: int) -> Tensor:
    page, row = divmod(first, page_size)
    rows = torch.arange(row, row + tokens, device=table.device)
    if row + tokens <= page_size:
        return torch.add(rows, table[:, page : page + 1], alpha=page_size)
    return table[:, page + rows // page_size].long() * page_size + rows % page_size


def _unquantised_part(attention: Any) -> Any:
    """Return a module whose weights show the layer's dtype and device."""
    return (
        attention.softmax_scaling if attention.kv_a_layernorm is None else attention.kv_a_layernorm
    )


def _streams_of(
    attention: Any, device: torch.device, index_dtype: torch.dtype | None, has_latents: bool
) -> dict[str, Any]:
    dtype = next(_unquantised_part(attention).parameters()).dtype
    checks.check_dtype("model", dtype, FLOAT_DTYPES)
    widths = {"latent": attention.kv_lora_rank, "rope": attention.qk_rope_head_dim}
    if device.type == "npu" and not widths["rope"]:  # the vendor's attention needs one, of zeros
        widths["rope"] = _VENDOR_ROPE
    kept = [{"window": window}] if (window := getattr(attention, "sliding_window", None)) else []
    streams: dict[str, Any] = {
        name: ((1, width), dtype, *kept) for name, width in widths.items() if width and has_latents
    }
    if attention.indexer is not None:
        streams["index_key"] = (1, attention.indexer.head_dim), index_dtype or dtype
        if index_dtype is not None:
            for_vendor = device.type == "npu" and index_dtype == torch.int8  # it takes no other
            streams["index_scale"] = (1,), torch.float16 if for_vendor else torch.float32
    return streams
