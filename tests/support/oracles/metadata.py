"""Decoder metadata in plain Python, one element at a time."""

from itertools import accumulate

import torch


def offsets(lengths):
    return [0, *accumulate(lengths)]


def padding_offsets(lengths, padded):
    rows = [b * padded + t for b, length in enumerate(lengths) for t in range(length)]
    return [row - token for token, row in enumerate(rows)]


def tokens_info(lengths):
    return [[b, t] for b, length in enumerate(lengths) for t in range(length)]


def may_attend(kind, row, column, queries, keys, head, window=None, block_sparse=None):
    if row >= queries or column >= keys:
        return False
    if kind == "padding":
        return True
    if kind == "bidirectional":
        return (row < queries - 1 and column < queries - 1) or row == queries - 1
    if kind == "bidirectional_glm":
        return column < queries - 1 or row == column == queries - 1
    row += keys - queries
    if kind == "sliding_window":
        return row - window < column <= row
    if kind == "causal" or column > row:
        return column <= row
    sparse, stride = block_sparse, block_sparse.vertical_stride
    step = 0 if sparse.homo_head_pattern else max(1, stride // (sparse.num_heads or 1))
    down, across = row // sparse.block_size, column // sparse.block_size
    return down - across < sparse.num_local_blocks or (across + head * step + 1) % stride == 0


def mask(kind, q_lens, kv_lens, rows, columns, **rule):
    heads = getattr(rule.get("block_sparse"), "num_heads", None)
    values = [
        may_attend(kind, row, column, queries, keys, head, **rule)
        for queries, keys in zip(q_lens, kv_lens or q_lens, strict=True)
        for head in range(heads or 1)
        for row in range(rows)
        for column in range(columns)
    ]
    shape = len(q_lens), *([heads] if heads else []), rows, columns
    return torch.tensor(values, dtype=torch.bool).view(shape)


def dynamic_inv_freq(length, dim, base, scale, positions):
    if length > positions and dim > 2:
        base *= (scale * length / positions - (scale - 1)) ** (dim / (dim - 2))
    return [base ** (-2 * i / dim) for i in range(dim // 2)]
