"""compressed_attention's two sources of keys: their checks and their canonical form."""

from npu_ops._core import checks
from npu_ops._core.op import Arguments
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.layout import check_layout, one_head_shape, to_canonical
from npu_ops.ops.attention.calls import KeySource
from npu_ops.ops.attention.inputs import as_indices
from npu_ops.ops.batch_inputs import KeyNames, check_capacity, check_key_layout, describe_batch
from npu_ops.ops.kv_cache.calls import StoredRows
from npu_ops.ops.kv_cache.packed_rows import check_rows


def check_sources(args: Arguments) -> tuple[KeySource, KeySource | None]:
    """Return the window, and the compressed entries if there are any."""
    query, layout = args.query, args.layout
    check_layout("query", query, layout)
    checks.check_kind("query", query, FLOAT_DTYPES, query.device)
    checks.check_size("query", query.shape[layout.index("N")], 1, checks.MAX_HEADS, "heads")

    window = _source(args, KeyNames("window", "window_table"), "window_indices", 1)
    if window.indices is None:
        window = window._replace(batch=window.batch._replace(window=args.window_size))
    if args.compressed is None:
        for name in ("indices", "block_table", "compressed_scales", "compressed_rope"):
            if vars(args)[name] is not None:
                checks.refuse(name, "None, since compressed is None", "a tensor")
        return window, None
    compressed = _source(args, KeyNames("compressed"), "indices", args.compress_ratio)
    if (kinds := _kinds(compressed.rows)) != _kinds(window.rows):
        checks.refuse("compressed", f"the window's format, {_kinds(window.rows)}", kinds)
    return window, compressed


def _kinds(rows: StoredRows) -> list[tuple[int, object]]:
    return [(part.shape[-1], part.dtype) for part in rows if part is not None]


def _source(args: Arguments, names: KeyNames, indices_name: str, ratio: int) -> KeySource:
    query, layout, table = args.query, args.layout, vars(args)[names.table]
    rows = check_rows(args, names.key, query.device)
    key_layout = check_key_layout(rows.values, layout, table, "1", names)
    rows = StoredRows._make(to_canonical(part, key_layout) for part in rows)
    if rows.values.shape[2] != 1:
        checks.refuse(names.key, "1 head", rows.values.shape[2])
    if rows.width != query.shape[-1]:
        checks.refuse(names.key, f"{query.shape[-1]} channels, like the query", rows.width)
    if (indices := vars(args)[indices_name]) is not None:
        shape = one_head_shape(query.shape, layout)
        indices = to_canonical(as_indices(indices_name, indices, shape, query.device), layout)

    query, lengths = to_canonical(query, layout), (args.query_lens, args.key_lens, table)
    batch = describe_batch(query, rows.values, layout, *lengths, args.causal, None, ratio, names)
    check_capacity(batch.keys, names.key)
    return KeySource(batch, rows, indices)
