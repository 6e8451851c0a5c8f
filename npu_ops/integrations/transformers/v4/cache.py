"""CompressedCache: the windows, entries and compressors' state of a patched DeepSeek-V4."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from npu_ops._core import checks
from npu_ops.cache import PagedCache
from npu_ops.cache.layout import FilePath
from npu_ops.cache.pool import DEFAULT_ROLLBACK
from npu_ops.cache.undo import UndoLog
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.integrations.transformers import attachments, families
from npu_ops.integrations.transformers.pooled_cache import PooledCache, _Layer
from npu_ops.integrations.transformers.v4 import stock_compressor, streams
from npu_ops.integrations.transformers.v4.passes import Pass
from npu_ops.integrations.transformers.v4.steps import Steps
from npu_ops.integrations.transformers.v4.streams import Compressed, LayerStreams

T = TypeVar("T")


class Filling(NamedTuple):
    """The layer that is running."""

    attention: Any
    shared: Pass
    kept: LayerStreams


class Scratch:
    """State that lasts for one forward pass."""

    def __init__(self) -> None:
        self.passes: dict[torch.device, Pass] = {}
        self.filling: Filling | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()


class CompressedCache(PooledCache):
    """A patched DeepSeek-V4's state. The model makes one itself if it is given none.

    Args:
        model: A model that `patch` has changed. Each layer's pages go on that layer's device.
        page_size, memory_budget, spill_dir: As for `PagedCache`. The budget is for all layers.
        max_rollback: How many tokens `crop` can go back from the greatest length so far.
    """

    _steps: Steps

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
            attachments.device_of(attention.kv_norm, attention, layer, decoder)
            for attention, layer in zip(attentions, decoder.layers, strict=False)
        ]
        dtype = next(decoder.get_input_embeddings().parameters()).dtype  # the norms are float32
        room = {"page_size": page_size, "memory_budget": memory_budget, "spill_dir": spill_dir}
        self._start(attentions, devices, dtype, index_dtype, max_rollback=max_rollback, **room)

    @classmethod
    def _for_one_call(
        cls, attention: Any, hidden: Tensor, index_dtype: torch.dtype | None
    ) -> "CompressedCache":
        cache = cls.__new__(cls)
        cache._start([attention], [hidden.device], hidden.dtype, index_dtype, max_rollback=0)
        return cache

    def _start(
        self,
        attentions: Sequence[Any],
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        index_dtype: torch.dtype | None,
        **options: Any,
    ) -> None:
        checks.check_dtype("model", dtype, FLOAT_DTYPES)
        declared, places = {}, {}
        for layer, (attention, device) in enumerate(zip(attentions, devices, strict=True)):
            for name, stream in streams.declared_by(attention, dtype, device, index_dtype).items():
                declared[f"{name}.{layer}"], places[f"{name}.{layer}"] = stream, device
        pool = PagedCache(declared, **options)
        pool._place(places)
        pool._describe({"kind": "CompressedCache"})
        self._steps, self._scratch = Steps(pool, len(attentions)), Scratch()
        Cache.__init__(self, layers=[_Layer(self._steps, i) for i in range(len(attentions))])

    def update(self, *arguments: Any, **options: Any) -> NoReturn:
        """A stock attention calls this, and is refused."""
        checks.refuse("model", "one that `patch` has changed, for a CompressedCache", "a stock one")

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor:
        """A stock compressor calls this, when a hook or an adapter makes the patch run it."""
        module, kept, filling = self._compressor_named(name)
        dtype, device = filling.kept.window.pages.dtype, filling.shared.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        return stock_compressor.read_tail(module, kept, filling.shared, dtype)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """A stock compressor calls this, after `get_compression_tail`."""
        module, kept, filling = self._compressor_named(name)
        tail, groups = checks.as_tensor("tail", tail), checks.as_tensor("groups", groups)
        return stock_compressor.write(module, kept, filling.shared, states, tail, groups)

    def _compressor_named(self, name: str) -> tuple[Any, Compressed, Filling]:
        if (filling := self._scratch.filling) is None:
            checks.refuse("cache", "one that a patched attention is filling", "a direct call")
        module, kept = filling.attention.compressor, filling.kept.compressor
        if name == "indexer":
            module, kept = module.indexer, filling.kept.indexer
        assert kept is not None
        return module, kept, filling

    def _reset(self, log: UndoLog) -> None:
        super()._reset(log)
        self._steps.forget_padding(log)

    def _select(self, log: UndoLog, rows: list[int]) -> None:
        self._steps.abandon(log)
        self._steps.select(log, rows)

    def _fill(
        self,
        attention: Any,
        layer: int,
        counts: Tensor | None,
        hidden: Tensor,
        write: Callable[[Filling], T],
    ) -> T:
        checks.check_between("layer_idx", layer, 0, len(self.layers) - 1)
        steps, device = self._steps, hidden.device
        if not steps.under_way:
            self._scratch, steps.mask = Scratch(), counts

        def write_from(first: int) -> T:
            scratch, kept = self._scratch, streams.find(steps.pool, attention, layer, device)
            if device not in scratch.passes:
                scratch.passes[device] = Pass(steps.pool, steps.span, device)
            try:
                scratch.filling = Filling(attention, scratch.passes[device], kept)
                return write(scratch.filling)
            finally:
                scratch.filling = None

        return steps.fill(layer, hidden.shape[0], hidden.shape[1], write_from)
