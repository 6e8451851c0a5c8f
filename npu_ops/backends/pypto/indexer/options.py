"""What a kernel is compiled for, beside its tensors' dtypes and fixed axes.

These are dataclasses, as PyPTO would turn a NamedTuple into a plain tuple.
"""

from dataclasses import dataclass

from npu_ops.ops.indexer.calls import Tiling

FIXPIPE_DIVISOR = 2048  # keeps query x key within float16


@dataclass(frozen=True)
class Selecting:
    tiling: Tiling
    causal: bool = True
    has_ranges: bool = False


@dataclass(frozen=True)
class Rotating:
    heads: int
    pairs: int
    interleaved: bool
    rope_last: bool
    hadamard: bool
    eps: float
