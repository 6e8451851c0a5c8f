"""The inputs that the indexer ops share: their checks and their canonical form."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops.layout import LAYOUTS, check_layout, describe_batch, one_head_shape, to_canonical
from npu_ops.ops.indexer.calls import IndexerInputs

DTYPES = (torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32)
ROUNDINGS = ("fp32", "ascend")
MAX_HEADS = 1 << 16
MAX_WIDTH = 1 << 16  # an int8 dot product of twice this would overflow int32

SCHEMA = (
    "Tensor query, Tensor key, Tensor weights, Tensor? query_scale=None, Tensor? key_scale=None, "
    "Tensor? query_lens=None, Tensor? key_lens=None, Tensor? block_table=None, "
    'Tensor? key_ranges=None, str layout="BSND", bool causal=True, str rounding="fp32"'
)


def for_schema(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    scales: tuple[Tensor | None, Tensor | None],
    integers: tuple[Integers | None, Integers | None, Integers | None, Integers | None],
    layout: str,
    causal: bool,
    rounding: str,
) -> tuple[object, ...]:
    """Turn what a user passed into the types that SCHEMA names, in its order."""
    query_scale, key_scale = scales
    query_lens, key_lens, block_table, key_ranges = integers
    return (
        checks.as_tensor("query", query),
        checks.as_tensor("key", key),
        checks.as_tensor("weights", weights),
        checks.as_optional_tensor("query_scale", query_scale),
        checks.as_optional_tensor("key_scale", key_scale),
        checks.as_integers("query_lens", query_lens, query),
        checks.as_integers("key_lens", key_lens, query),
        checks.as_integers("block_table", block_table, query),
        checks.as_integers("key_ranges", key_ranges, query),
        checks.as_choice("layout", layout, LAYOUTS),
        checks.as_flag("causal", causal),
        checks.as_choice("rounding", rounding, ROUNDINGS),
    )


def check_and_convert(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_scale: Tensor | None,
    key_scale: Tensor | None,
    query_lens: Tensor | None,
    key_lens: Tensor | None,
    block_table: Tensor | None,
    key_ranges: Tensor | None,
    layout: str,
    causal: bool,
    rounding: str,
) -> tuple[IndexerInputs, tuple[int, ...]]:
    """Return the canonical form of SCHEMA's arguments, and the result's shape without D."""
    layout = checks.as_choice("layout", layout, LAYOUTS)
    ascend_rounding = checks.as_choice("rounding", rounding, ROUNDINGS) == "ascend"
    device, dtype = query.device, query.dtype
    check_layout("query", query, layout)
    checks.check_kind("query", query, DTYPES, device)
    if ascend_rounding and dtype != torch.int8:
        checks.refuse("query", 'dtype torch.int8, since rounding is "ascend"', dtype)
    query_shape = tuple(query.shape)
    checks.check_tensor("weights", weights, query_shape[:-1], checks.FLOAT_DTYPES, device)
    checks.check_tensor("query_scale", query_scale, query_shape[:-1], checks.FLOAT_DTYPES, device)

    key_layout = layout if block_table is None else "BSND"
    if block_table is None:
        check_layout("key", key, layout)
    else:
        checks.check_rank("key", key, 4, "[pages, page_size, 1, D], since block_table is given")
    key_shape = (*one_head_shape(key.shape, key_layout), query_shape[-1])
    checks.check_tensor("key", key, key_shape, (dtype,), device)
    checks.check_tensor("key_scale", key_scale, key_shape[:-1], checks.FLOAT_DTYPES, device)

    query, key = to_canonical(query, layout), to_canonical(key, key_layout)
    batch = describe_batch(
        query, key, layout, query_lens, key_lens, block_table, causal, key_ranges
    )
    inputs = IndexerInputs(
        batch,
        query,
        key,
        to_canonical(weights, layout),
        None if query_scale is None else to_canonical(query_scale, layout),
        None if key_scale is None else to_canonical(key_scale, key_layout),
        ascend_rounding,
    )
    check_limits(inputs, "query", "key")
    return inputs, one_head_shape(query_shape, layout)


def check_limits(inputs: IndexerInputs, query_name: str, key_name: str) -> None:
    _, _, heads, width = inputs.query.shape
    checks.check_size(query_name, heads, 1, MAX_HEADS, "heads")
    checks.check_size(query_name, width, 1, MAX_WIDTH, "channels a head")
    keys = inputs.batch.keys
    holder = key_name if keys.table is None else "block_table"
    checks.check_size(holder, keys.capacity, 0, checks.MAX_KEYS, "keys a request")
