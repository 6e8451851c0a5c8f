"""What the vendor's operators take on each Ascend chip, from its documentation and source.

The torch_npu back end routes by this table, and the stand-in in npu_ops.compat enforces it.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from npu_ops._core import checks
from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.formats.quantised import FORMATS, HIFLOAT8

CANN_VERSIONS = ("9.0", "9.1", "9.2")
HALVES = (torch.float16, torch.bfloat16)
ABSORBED_MLA, PER_TILE = 2, 2  # the only attention_mode, and the only key_quant_mode
Dtypes = tuple[torch.dtype, ...]
_ALL_FP16 = (torch.float16, torch.float16, torch.float16)
_FP32_SCALES = (torch.bfloat16, torch.float32, torch.float32)
_PAGE_SIZES = Sizes(1024, step=16)
_QUANTISED_TOP_K = Sizes(2048)
_FLOAT_TOP_K = Sizes(2048, also=(3072, 4096, 5120, 6144, 7168, 8192))


class Chip(NamedTuple):
    name: str
    device_name: str  # one of its family
    soc_versions: range  # torch_npu's numbers for the family
    memory: int  # bytes on one `device_name`: hicann/runtime src/platform/platform_config
    cann: str | None  # None: no particular version

    codes: Dtypes
    block_inputs: Dtypes
    block_rows: tuple[int, ...]
    block_columns: tuple[int, ...]
    quant_modes: tuple[str, ...]
    # Block quantisation takes x * (1 / amax * 127), and keeps NaN and infinity in amax.
    multiplies_by_reciprocal: bool

    heads: Sizes | Collection[int]
    fp32_weights: bool
    # For each quantised key dtype, the dtypes of (weights, query scale, key scale).
    factors: Mapping[torch.dtype, tuple[Dtypes, ...]]
    # The indexer sorts fp32 scores. Otherwise it selects on bfloat16 ones, in no order.
    sorts: bool

    attention_heads: Sizes | Collection[int]
    attended_codes: Dtypes
    sparse_block: int  # the largest
    sinks: bool
    # Otherwise attention reads no more entries than a row has visible keys.
    reads_every_entry: bool

    scattered: Dtypes
    scatter_skips: bool  # it is known to skip index -1

    def unsupported_block_quant(
        self, x: torch.dtype, code: torch.dtype, rows: int, columns: int, dst_type_max: float
    ) -> str | None:
        return self.first_limit(
            unsupported("x", x, self.block_inputs),
            self._unsupported_code(code, dst_type_max),
            unsupported("row_block_size", rows, self.block_rows),
            unsupported("col_block_size", columns, self.block_columns),
        )

    def unsupported_dynamic_quant(
        self,
        x: torch.dtype,
        smooth: torch.dtype | None,
        code: torch.dtype,
        mode: str,
        dst_type_max: float,
    ) -> str | None:
        return self.first_limit(
            unsupported("input", x, HALVES),
            None if smooth is None else unsupported("smooth_scales", smooth, (x,)),
            self._unsupported_code(code, dst_type_max),
            unsupported("quant_mode", mode, self.quant_modes),
        )

    def unsupported_indexer(
        self, dtype: torch.dtype, heads: int, width: int, page_size: int | None, k: int
    ) -> str | None:
        return self.first_limit(
            unsupported("query", dtype, (*HALVES, *self.factors)),
            unsupported("query's heads", heads, self.heads),
            unsupported("query's channels", width, (128,)),
            None if page_size is None else unsupported("key's block size", page_size, _PAGE_SIZES),
            unsupported("sparse_count", k, _FLOAT_TOP_K if dtype in HALVES else _QUANTISED_TOP_K),
        )

    def unsupported_attention(
        self,
        dtype: torch.dtype,
        heads: int,
        kv_heads: int,
        width: int,
        rope: int,
        page_size: int | None,
        sinks: bool,
    ) -> str | None:
        return self.first_limit(
            unsupported("query", dtype, HALVES),
            unsupported("query's heads", heads, self.attention_heads),
            unsupported("key's heads", kv_heads, (1,)),
            unsupported("query's channels", width, (512,)),
            unsupported("query_rope's channels", rope, (64,)),
            None if page_size is None else unsupported("key's block size", page_size, _PAGE_SIZES),
            "sinks: expected None, got a tensor" if sinks and not self.sinks else None,
        )

    def float_weights(self, query: torch.dtype) -> Dtypes:
        return (query, torch.float32) if self.fp32_weights else (query,)

    def first_limit(self, *reasons: str | None) -> str | None:
        reason = first_reason(*reasons)
        return None if reason is None else f"{reason} (the limit on {self.name})"

    def _unsupported_code(self, code: torch.dtype, dst_type_max: float) -> str | None:
        return first_reason(
            unsupported(
                "dst_type", FORMATS[code].name, [FORMATS[each].name for each in self.codes]
            ),
            unsupported("dst_type_max", dst_type_max, (0, 15, 56, 224, 32768)),
        )


_A2 = Chip(
    name="A2",
    device_name="Ascend910B1",
    soc_versions=range(220, 240),
    memory=64 << 30,
    cann=None,
    codes=(torch.int8,),
    block_inputs=HALVES,
    block_rows=(1,),
    block_columns=(128,),
    quant_modes=("pertoken",),
    multiplies_by_reciprocal=True,
    heads=Sizes(64),
    fp32_weights=True,
    factors={torch.int8: (_ALL_FP16,)},
    sorts=True,
    attention_heads=(1, 2, 4, 8, 16, 32, 64, 128),
    attended_codes=(torch.int8,),
    sparse_block=128,
    sinks=False,
    reads_every_entry=False,
    scattered=(*HALVES, torch.float32, torch.bool, torch.int64, torch.int8),
    scatter_skips=False,
)
_A3 = _A2._replace(name="A3", device_name="Ascend910_9391", soc_versions=range(250, 260))
_A5 = Chip(
    name="A5",
    device_name="Ascend950PR_9579",
    soc_versions=range(260, 261),
    memory=128 << 30,
    cann=None,
    codes=tuple(FORMATS),
    block_inputs=(*HALVES, torch.float32),
    block_rows=(1, 64, 128, 256, 512),
    block_columns=(64, 128, 192, 256),
    quant_modes=("pertoken", "pertensor"),
    multiplies_by_reciprocal=False,
    heads=(8, 16, 24, 32, 64),
    fp32_weights=False,
    factors={
        torch.int8: (_ALL_FP16,),
        torch.float8_e4m3fn: (_FP32_SCALES, _ALL_FP16),
        HIFLOAT8: (_FP32_SCALES,),
    },
    sorts=False,
    attention_heads=Sizes(128),
    attended_codes=(torch.int8, torch.float8_e4m3fn, HIFLOAT8),
    sparse_block=1,
    sinks=True,
    reads_every_entry=True,
    scattered=(*_A2.scattered, torch.float8_e4m3fn, torch.float8_e5m2),
    scatter_skips=True,
)
CHIPS = {chip.name: chip for chip in (_A2, _A3, _A5)}


def chip_for(name: str, cann: str | None) -> Chip:
    chip = CHIPS[checks.as_choice("chip", name, CHIPS)]
    return (
        chip if cann is None else chip._replace(cann=checks.as_choice("cann", cann, CANN_VERSIONS))
    )
