"""The streams that a V4 layer keeps in a pool."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops import PackedViews
from npu_ops._core import checks
from npu_ops.cache import PagedCache
from npu_ops.cache.group import Group
from npu_ops.formats import mxfp4

MXFP4 = torch.float4_e2m1fn_x2
_Declared = dict[str, tuple[tuple[int, ...], torch.dtype, dict[str, int]]]


class Stream(NamedTuple):
    group: Group
    name: str

    @property
    def pages(self) -> Tensor:
        return self.group.storage.pages[self.name]


class Compressed(NamedTuple):
    """What one compressor keeps."""

    entries: Stream
    scales: Stream | None
    state: Stream

    @property
    def rows(self) -> Tensor | PackedViews:
        """The entries, as the ops take them."""
        values, scales = self.entries.pages, self.scale_pages
        return values if scales is None else PackedViews(values, scales, None)

    @property
    def scale_pages(self) -> Tensor | None:
        if self.scales is None:
            return None
        pages = self.scales.pages
        return pages.view(torch.float8_e8m0fnu) if pages.dtype == torch.uint8 else pages

    def takes_hadamard(self, width: int) -> bool:
        return self.scales is not None and width.bit_count() == 1


class LayerStreams(NamedTuple):
    window: Stream
    compressor: Compressed | None
    indexer: Compressed | None


def declared_by(
    attention: Any, dtype: torch.dtype, device: torch.device, index_dtype: torch.dtype | None
) -> _Declared:
    row = 1, attention.head_dim
    streams: _Declared = {"window": (row, dtype, {"window": attention.sliding_window})}
    if (compressor := attention.compressor) is None:
        return streams
    ratio = {"ratio": compressor.compress_rate}
    streams |= {"entries": (row, dtype, ratio), "state": _state_of(compressor)}
    if (indexer := compressor.indexer) is None:
        return streams
    width = indexer.head_dim
    if index_dtype == MXFP4:
        streams["index_key"] = (1, width // 2), torch.uint8, ratio
        streams["index_scale"] = (1, width // mxfp4.GROUP), torch.uint8, ratio
    else:
        streams["index_key"] = (1, width), index_dtype or dtype, ratio
        if index_dtype is not None:
            for_vendor = device.type == "npu" and index_dtype == torch.int8  # it takes no other
            streams["index_scale"] = (1,), torch.float16 if for_vendor else torch.float32, ratio
    return streams | {"index_state": _state_of(indexer)}


def find(pool: PagedCache, attention: Any, layer: int, device: torch.device) -> LayerStreams:
    """Look up a layer's streams, and refuse a pool that was made for another model or place."""

    def stream(name: str, ratio: int = 1, window: int | None = None) -> Stream:
        group = pool._group_of.get(name := f"{name}.{layer}")
        if group is None or group.kind[:2] != (ratio, window):
            checks.refuse("cache", "one made for this model", f"one with no fitting stream {name}")
        return Stream(group, name)

    window = stream("window", window=attention.sliding_window)
    if (place := window.group.storage.devices[window.name]) != device:
        expected = f"one made with the model where it is now: layer {layer} on {device}"
        checks.refuse("cache", expected, f"one with that layer on {place}")
    if (compressor := attention.compressor) is None:
        return LayerStreams(window, None, None)
    ratio = compressor.compress_rate
    entries = Compressed(stream("entries", ratio), None, stream("state", ratio))
    if compressor.indexer is None:
        return LayerStreams(window, entries, None)
    scales = stream("index_scale", ratio) if f"index_scale.{layer}" in pool._group_of else None
    keys = Compressed(stream("index_key", ratio), scales, stream("index_state", ratio))
    return LayerStreams(window, entries, keys)


def _state_of(compressor: Any) -> tuple[tuple[int, ...], torch.dtype, dict[str, int]]:
    ratio, channels = compressor.position_bias.shape
    options = {"ratio": ratio, "state_groups": channels // compressor.head_dim}
    return (2 * channels,), torch.float32, options
