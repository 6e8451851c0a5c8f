"""Encodes and decodes cached rows: the ops behind KVCache's modes."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Converter, dtype_in, one_of
from npu_ops._core.checks import MAX_WIDTH
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.formats import keys
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.ops.kv_cache.calls import DecodeCall, EncodeCall

_ENCODED_MODES = keys.MODES[1:]
_Mode = Annotated[str, one_of(_ENCODED_MODES)]


def _prepare_encoding(args: Arguments, outputs: Outputs) -> EncodeCall:
    values, name = args.values, args.name
    checks.check_rank(name, values, 3, "[tokens, heads, width]")
    checks.check_kind(name, values, FLOAT_DTYPES, values.device)
    checks.check_size(name, values.shape[2], 1, MAX_WIDTH, "channels")
    items = keys.of_mode(args.mode, values.dtype).row_items(values.shape[2])
    rows = outputs.allocate("rows", (*values.shape[:2], items), torch.uint8)
    return EncodeCall(values, rows, args.mode, name)


def _prepare_decoding(args: Arguments, outputs: Outputs) -> DecodeCall:
    checks.check_between("width", args.width, 1, MAX_WIDTH)
    rows, items = args.rows, keys.of_mode(args.mode, args.dtype).row_items(args.width)
    checks.check_rank("rows", rows, 3, "[tokens, heads, bytes]")
    checks.check_tensor("rows", rows, (*rows.shape[:2], items), (torch.uint8,), rows.device)
    out = outputs.allocate("out", (*rows.shape[:2], args.width), args.dtype)
    return DecodeCall(rows.contiguous(), out, args.mode)


@op(_prepare_encoding)
def kv_encode(values: Tensor, mode: _Mode, name: str, backend: str | None = None) -> Tensor:
    """Return the bytes of each row of `values`, which errors call `name`."""


@op(_prepare_decoding)
def kv_decode(
    rows: Tensor,
    mode: _Mode,
    width: Annotated[int, Converter("int", checks.as_size)],
    dtype: Annotated[torch.dtype, dtype_in(FLOAT_DTYPES)],
    backend: str | None = None,
) -> Tensor:
    """Undo `kv_encode`."""


@samples(kv_encode)
def _encoding_samples(sampler: Sampler) -> Iterator[Sample]:
    for mode in _ENCODED_MODES:
        for width, dtype in zip((128, 37, 80), FLOAT_DTYPES, strict=True):
            values = sampler.normal(sampler.size(9), 3, sampler.size(width), dtype=dtype)
            yield {"values": values, "mode": mode, "name": "values"}


@samples(kv_decode)
def _decoding_samples(sampler: Sampler) -> Iterator[Sample]:
    for each in _encoding_samples(sampler):
        rows, values = kv_encode(**each, backend="reference"), each["values"]
        yield {"rows": rows, "mode": each["mode"], "width": values.shape[2], "dtype": values.dtype}
