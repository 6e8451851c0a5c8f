"""How one layer's keys and values become a pool's rows, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache.layout import DTYPES, Stream
from npu_ops.formats import keys
from npu_ops.ops.kv_cache.codec import kv_decode, kv_encode

SIDES = ("key", "value")


class KVFormat(NamedTuple):
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    key_mode: str
    value_mode: str

    def stream(self, side: str) -> Stream:
        format = keys.of_mode(self._mode(side), self.dtype)
        return Stream((self.num_kv_heads, format.row_items(self.head_dim)), format.storage_dtype)

    def encode(self, side: str, values: Tensor, backend: str | None) -> Tensor:
        mode = self._mode(side)
        if mode == "none":
            return values.to(self.dtype)
        narrow = values.float() if values.dtype == torch.float64 else values
        return kv_encode(narrow, mode, side, backend)

    def decode(self, side: str, rows: Tensor, backend: str | None) -> Tensor:
        mode = self._mode(side)
        if mode == "none":
            return rows
        return kv_decode(rows, mode, self.head_dim, self.dtype, backend)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"dtype": str(self.dtype).removeprefix("torch.")}

    def _mode(self, side: str) -> str:
        return self.key_mode if side == "key" else self.value_mode


def as_format(
    num_kv_heads: int, head_dim: int, dtype: torch.dtype, key_mode: str, value_mode: str
) -> KVFormat:
    checks.check_dtype("dtype", dtype, keys.FLOAT_DTYPES)
    return KVFormat(
        checks.as_size("num_kv_heads", num_kv_heads, 1),
        checks.as_size("head_dim", head_dim, 1, checks.MAX_WIDTH),
        dtype,
        checks.as_choice("key_mode", key_mode, keys.MODES),
        checks.as_choice("value_mode", value_mode, keys.MODES),
    )


def from_json(described: dict[str, Any]) -> KVFormat:
    heads, width, dtype, *modes = (described[name] for name in KVFormat._fields)
    return as_format(heads, width, DTYPES[dtype], *modes)
