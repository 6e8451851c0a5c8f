"""sparse_attention's inputs: their checks and their canonical form."""

import math

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops.formats.keys import DTYPES as FLOATS
from npu_ops.formats.keys import MAX_WIDTH
from npu_ops.layout import LAYOUTS, check_layout, describe_batch, to_canonical
from npu_ops.ops.attention.calls import SparseCall
from npu_ops.ops.indexer.inputs import MAX_HEADS

CODES = (torch.int8, torch.float8_e4m3fn)
SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor indices, float scale, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? key_scale=None, Tensor? value_scale=None, "
    "Tensor? query_lens=None, Tensor? key_lens=None, Tensor? block_table=None, "
    'str layout="BSND", bool causal=True, Tensor? sinks=None'
)


def for_schema(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: float,
    parts: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None],
    integers: tuple[Integers | None, Integers | None, Integers | None],
    layout: str,
    causal: bool,
    sinks: Tensor | None,
) -> tuple[object, ...]:
    """Turn what a user passed into the types that SCHEMA names, in its order."""
    query_rope, key_rope, key_scale, value_scale = parts
    query_lens, key_lens, block_table = integers
    return (
        checks.as_tensor("query", query),
        checks.as_tensor("key", key),
        checks.as_tensor("value", value),
        checks.as_tensor("indices", checks.as_integers("indices", indices, query)),
        checks.as_real("scale", scale),
        checks.as_optional_tensor("query_rope", query_rope),
        checks.as_optional_tensor("key_rope", key_rope),
        checks.as_optional_tensor("key_scale", key_scale),
        key_scale
        if value is key and value_scale is None
        else checks.as_optional_tensor("value_scale", value_scale),
        checks.as_integers("query_lens", query_lens, query),
        checks.as_integers("key_lens", key_lens, query),
        checks.as_integers("block_table", block_table, query),
        checks.as_choice("layout", layout, LAYOUTS),
        checks.as_flag("causal", causal),
        checks.as_optional_tensor("sinks", sinks),
    )


def check_and_convert(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    scale: float,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    query_lens: Tensor | None,
    key_lens: Tensor | None,
    block_table: Tensor | None,
    layout: str,
    causal: bool,
    sinks: Tensor | None,
) -> SparseCall:
    """Return the call for SCHEMA's arguments. Its outputs are still to be set."""
    layout, device = checks.as_choice("layout", layout, LAYOUTS), query.device
    key_layout = layout if block_table is None else "BSND"
    check_layout("query", query, layout)
    if block_table is None:
        check_layout("key", key, layout)
    else:
        checks.check_rank("key", key, 4, "[pages, page_size, H, D], since block_table is given")
    axis, key_axis = layout.index("N"), key_layout.index("N")
    heads, kv_heads = query.shape[axis], key.shape[key_axis]
    checks.check_size("query", heads, 1, MAX_HEADS, "heads")
    if kv_heads == 0 or heads % kv_heads:
        checks.refuse("key", f"a number of heads that divides the query's {heads}", kv_heads)
    if not math.isfinite(scale):
        checks.refuse("scale", "a finite number", scale)

    query_rows, key_rows = tuple(query.shape[:-1]), tuple(key.shape[:-1])
    _check_rows("query", query, query_rows, FLOATS, device)
    checks.check_tensor("key", key, (*key_rows, query.shape[-1]), FLOATS + CODES, device)
    _check_rows("value", value, key_rows, FLOATS + CODES, device)
    _check_scale("key", key, key_scale)
    _check_scale("value", value, value_scale)
    if query_rope is not None and key_rope is not None:
        _check_rows("query_rope", query_rope, query_rows, FLOATS, device)
        checks.check_tensor("key_rope", key_rope, (*key_rows, query_rope.shape[-1]), FLOATS, device)
    elif query_rope is not None or key_rope is not None:
        checks.refuse(
            "query_rope" if query_rope is None else "key_rope", "both ropes or neither", None
        )
    index_rows = *query_rows[:axis], kv_heads, *query_rows[axis + 1 :]
    indices = checks.shaped_if_empty(indices, (*index_rows, 0))
    _check_rows("indices", indices, index_rows, checks.INDEX_DTYPES, device, 0, checks.MAX_TOP_K)
    checks.check_tensor("sinks", sinks, (heads,), checks.WIDE_FLOAT_DTYPES, device)

    def keyed(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else to_canonical(tensor, key_layout)

    query, key = to_canonical(query, layout), to_canonical(key, key_layout)
    batch = describe_batch(query, key, layout, query_lens, key_lens, block_table, causal, None)
    holder = "key" if block_table is None else "block_table"
    checks.check_size(holder, batch.keys.capacity, 0, checks.MAX_KEYS, "keys a request")
    return SparseCall(
        batch,
        query,
        None if query_rope is None else to_canonical(query_rope, layout),
        key,
        keyed(key_rope),
        to_canonical(value, key_layout),
        keyed(key_scale),
        keyed(value_scale),
        to_canonical(indices, layout),
        sinks,
        scale,
        out=query,
        lse=None,
        layout=layout,
    )


def _check_rows(
    name: str,
    tensor: Tensor,
    rows: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    least: int = 1,
    most: int = MAX_WIDTH,
) -> None:
    """Check all but the last axis against `rows`, and that one against its limits."""
    if tensor.shape[:-1] != rows:
        checks.refuse(name, f"shape [{', '.join(map(str, rows))}, any]", list(tensor.shape))
    checks.check_kind(name, tensor, dtypes, device)
    checks.check_size(name, tensor.shape[-1], least, most, "items in the last axis")


def check_scaled_if_codes(name: str, tensor: Tensor, scale_name: str, scale: Tensor | None) -> None:
    if (scale is None) == (tensor.dtype in CODES):
        expected, got = ("a tensor", None) if scale is None else ("None", "a tensor")
        checks.refuse(scale_name, f"{expected}, since {name} is {tensor.dtype}", got)


def _check_scale(name: str, tensor: Tensor, scale: Tensor | None) -> None:
    check_scaled_if_codes(name, tensor, f"{name}_scale", scale)
    if scale is not None:
        _check_rows(
            f"{name}_scale", scale, tuple(tensor.shape[:-1]), checks.FLOAT_DTYPES, tensor.device
        )
        check_groups(f"{name}_scale", scale.shape[-1], tensor.shape[-1])


def check_groups(name: str, groups: int, width: int) -> None:
    if groups == 0 or width % groups:
        checks.refuse(name, f"a number of groups that divides the {width} channels", groups)
