"""KVCache: one attention layer's encoded keys and values, with attention over them."""

from array import array

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops.cache import kv_format
from npu_ops.cache.kv_format import SIDES
from npu_ops.cache.layout import FilePath
from npu_ops.cache.pool import CacheUsage, PagedCache, Ranges, as_seq
from npu_ops.cache.undo import atomically
from npu_ops.errors import CacheFileError
from npu_ops.ops.attention.kv_attend import kv_attend


class KVCache:
    """One attention layer's keys and values, encoded on a `PagedCache`.

    Args:
        num_kv_heads, head_dim: The shape of a token's key, and of its value.
        dtype: float32, float16 or bfloat16: what `read` returns, and what mode none stores.
        key_mode, value_mode: none, int8, tq4 or tq3.
        page_size, memory_budget, spill_dir, device: As for `PagedCache`.
    """

    def __init__(
        self,
        num_kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        key_mode: str = "none",
        value_mode: str = "none",
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self._format = kv_format.as_format(num_kv_heads, head_dim, dtype, key_mode, value_mode)
        self._pool = PagedCache(
            {side: self._format.stream(side) for side in SIDES},
            page_size=page_size,
            memory_budget=memory_budget,
            spill_dir=spill_dir,
            device=device,
        )
        self._pool._describe({"kind": "KVCache", **self._format.as_json()})

    @property
    def pool(self) -> PagedCache:
        """The encoded pages, in the streams "key" and "value"."""
        return self._pool

    def append(
        self, key: Tensor, value: Tensor, seq: int = 0, *, backend: str | None = None
    ) -> None:
        """Add tokens: `key` and `value` are [n, heads, head_dim], as floats of 16 bits or more.

        Raises:
            ParametersInvalid: For a bad argument, or a value that a mode cannot encode.
            CacheFull, CacheFileError: If there is no room in memory, or on disk.
        """
        form, pool = self._format, self._pool
        seq, backend = as_seq(seq), dispatch.as_backend_name(backend)
        checks.check_rank("key", checks.as_tensor("key", key), 3, "[n, heads, head_dim]")
        shape, rows, device = (key.shape[0], form.num_kv_heads, form.head_dim), {}, pool.device
        for side, given in zip(SIDES, (key, checks.as_tensor("value", value)), strict=True):
            checks.check_tensor(side, given, shape, checks.WIDE_FLOAT_DTYPES, device)
            rows[side] = form.encode(side, given, backend)
        atomically(pool._append, seq, shape[0], rows, "key")

    def read(self, seq: int = 0, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
        """Return the decoded keys and values, each [length, heads, head_dim]."""
        rows, backend = self._pool.read(seq), dispatch.as_backend_name(backend)
        key, value = (self._format.decode(side, rows[side], backend) for side in SIDES)
        return key, value

    def attend(
        self,
        query: Tensor,
        seq: int = 0,
        *,
        scale: float | None = None,
        causal: bool = True,
        backend: str | None = None,
    ) -> Tensor:
        """Return softmax(query . key * scale) @ value, straight from the encoded pages.

        Args:
            query: [n, query heads, head_dim] in float32, float16 or bfloat16. Neighbouring query
                heads share a KV head.
            seq: The sequence.
            scale: By default, head_dim ** -0.5.
            causal: The queries are those of the last n tokens, and each sees the keys up to its
                own. If False, each sees all keys.
            backend: Forces a back end.

        Returns:
            A tensor like `query`. It is zero if there are no keys.
        """
        form, pool = self._format, self._pool
        checks.as_tensor("query", query)
        checks.check_rank("query", query, 3, "[n, query heads, head_dim]")
        if query.shape[2] != form.head_dim:
            checks.refuse("query", f"heads of {form.head_dim} channels", query.shape[2])
        held = pool._table.of(as_seq(seq))
        if checks.as_flag("causal", causal) and query.shape[0] > held.length:
            checks.refuse("query", f"at most the {held.length} tokens appended", len(query))
        return kv_attend(
            query,
            pool.pages("key"),
            pool.pages("value"),
            form.key_mode,
            form.value_mode,
            pool._tensor(held.pages[:]),
            pool._tensor(array("i", [held.length])),
            form.head_dim**-0.5 if scale is None else scale,
            causal,
            backend,
        )

    def length(self, seq: int = 0) -> int:
        """Return a sequence's number of tokens."""
        return self._pool.length(seq)

    def rollback(self, remove: int, reserve: Ranges = (), seq: int = 0) -> None:
        """See `PagedCache.rollback`. Kept tokens are not encoded again."""
        self._pool.rollback(remove, reserve, seq)

    def fork(self, seq: int = 0) -> int:
        """See `PagedCache.fork`."""
        return self._pool.fork(seq)

    def free(self, seq: int) -> None:
        """See `PagedCache.free`."""
        self._pool.free(seq)

    def clear(self) -> None:
        """See `PagedCache.clear`."""
        self._pool.clear()

    def usage(self) -> CacheUsage:
        """See `PagedCache.usage`."""
        return self._pool.usage()

    def save(self, path: FilePath) -> None:
        """See `PagedCache.save`."""
        self._pool.save(path)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
        device: torch.device | str = "cpu",
    ) -> "KVCache":
        """See `PagedCache.load`. The file holds the shape, dtype and modes."""
        pool = PagedCache.load(
            path, memory_budget=memory_budget, spill_dir=spill_dir, device=device
        )
        streams, _, contents = pool._layout
        try:
            form = kv_format.from_json(contents or {})
        except (LookupError, TypeError, ValueError):
            form = None
        if form is None or streams != {side: form.stream(side) for side in SIDES}:
            raise CacheFileError(f"cannot load {path}: it holds a PagedCache, but not a KVCache")
        cache = cls.__new__(cls)
        cache._format, cache._pool = form, pool
        return cache
