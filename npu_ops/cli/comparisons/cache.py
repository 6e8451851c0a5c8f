from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.cli.comparisons.target import REFERENCE, Case, Cases, Target, check_equal, normal
from npu_ops.formats import keys as cache_modes
from npu_ops.ops.kv_cache.codec import kv_decode, kv_encode


def _encode(values: Tensor, mode: str, backend: str) -> Any:
    return kv_encode(values, mode, "values", backend)


def _decode(rows: Tensor, mode: str, width: int, dtype: torch.dtype, backend: str) -> Any:
    return kv_decode(rows, mode, width, dtype, backend)


def _codec_cases(decode: bool) -> Iterator[Case]:
    for mode in cache_modes.MODES[1:]:
        for width, dtype in zip((128, 37, 80), cache_modes.DTYPES, strict=True):
            values = normal(9, 3, width).to(dtype)
            if decode:
                arguments = _encode(values, mode, "reference"), mode, width, dtype
                yield partial(check_equal, _decode, arguments, {})
            else:
                yield partial(check_equal, _encode, (values, mode), {})


def _check_attend(mode: str, queries: int, width: int, target: Target) -> None:
    def attend(query: Tensor, key: Tensor, value: Tensor, backend: str) -> Tensor:
        cache = npu_ops.KVCache(2, width, key_mode=mode, value_mode=mode, device=key.device)
        cache.append(key, value, backend=backend)
        return cache.attend(query, backend=backend)

    arguments = normal(queries, 8, width), *normal(2, 300, 2, width)
    actual, expected = (each.run(attend, *arguments) for each in (target, REFERENCE))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def _attend_cases() -> Iterator[Case]:
    for mode in cache_modes.MODES:
        for queries, width in ((1, 128), (2, 37), (20, 64)):
            yield partial(_check_attend, mode, queries, width)


CHECKS: dict[str, Cases] = {
    "kv_encode": partial(_codec_cases, decode=False),
    "kv_decode": partial(_codec_cases, decode=True),
    "kv_attend": _attend_cases,
}
