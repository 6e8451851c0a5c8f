"""The vendor's layouts and lengths, as the keywords of our ops."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops._core.constraints import unsupported
from npu_ops.compat.torch_npu import _chip

ALL_TOKENS = 2**63 - 1
_NO_MASK, _CAUSAL = 0, 3


def names(key_suffix: str) -> dict[str, str]:
    """The indexers call the keys' side "key", and attention calls it "kv"."""
    return {
        "query_lens": "actual_seq_lengths_query",
        "key_lens": f"actual_seq_lengths_{key_suffix}",
    }


def is_causal(sparse_mode: int, pre_tokens: int, next_tokens: int) -> bool:
    _chip.enforce(unsupported("sparse_mode", sparse_mode, (_NO_MASK, _CAUSAL)))
    _chip.enforce(unsupported("pre_tokens", pre_tokens, (ALL_TOKENS,)))
    _chip.enforce(unsupported("next_tokens", next_tokens, (ALL_TOKENS,)))
    return sparse_mode == _CAUSAL


def batch_keywords(
    query: Tensor,
    query_lens: Integers | None,
    key_lens: Integers | None,
    block_table: Integers | None,
    layout_query: str,
    layout_key: str,
    key_suffix: str,
) -> dict[str, Any]:
    query_name, key_name = names(key_suffix).values()
    layout = _layout("layout_query", layout_query, ("BSND", "TND"))
    key_layout = _layout(f"layout_{key_suffix}", layout_key, (layout, "PA_BSND"))
    if (key_layout == "PA_BSND") != (block_table is not None):
        expected = "a tensor" if block_table is None else "None"
        got = None if block_table is None else "a table"
        checks.refuse("block_table", f"{expected}, since layout_{key_suffix} is {key_layout}", got)

    given = {query_name: query_lens, key_name: key_lens, "block_table": block_table}
    for name, value in given.items():
        _chip.require_int32(name, value)
    tensors = {
        name: None if x is None else checks.as_integers(name, x, query) for name, x in given.items()
    }
    counts = [len(x) for x in tensors.values() if x is not None and x.ndim]
    for name, side in ((query_name, layout), (key_name, key_layout)):
        if side == "TND" and (ends := tensors[name]) is not None:
            tensors[name] = _per_request(name, ends, min(counts, default=0))
    return {
        "query_lens": tensors[query_name],
        "key_lens": tensors[key_name],
        "block_table": tensors["block_table"],
        "layout": layout,
    }


def _layout(name: str, value: str, choices: tuple[str, ...]) -> str:
    _chip.require(name, value, choices)  # a device minds the letter case
    return checks.as_choice(name, value, choices)


def _per_request(name: str, ends: Tensor, requests: int) -> Tensor:
    checks.check_rank(name, ends, 1, "[B]")
    checks.check_dtype(name, ends.dtype, checks.INDEX_DTYPES)
    lens = torch.diff(ends.long(), prepend=ends.new_zeros(1, dtype=torch.int64))
    if _chip.has_values(ends):
        if len(ends) == requests + 1 and ends[0] == 0:
            expected = f"{requests} cumulative lengths, with no leading 0"
            checks.refuse(name, expected, checks.shown(ends.tolist()))
        checks.check_entries(name, ends, lens < 0, "cumulative lengths, which never fall, for TND")
    return lens
