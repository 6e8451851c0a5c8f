"""What the vendor's operators take on each Ascend chip and CANN version.

The torch_npu back end routes by this table, and the stand-in in npu_ops.compat enforces it. The
comments name each limit's source. "docs" is an operator's page in Ascend/op-plugin, whose branches
26.0.0, 26.1.0 and master go with CANN 9.0, 9.1 and 9.2. Paths are in hicann/ops-nn, which has a
branch for each version, or, under attention/, in hicann/ops-transformer.
"""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from npu_ops._core import checks
from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.formats.quantised import FORMATS, HIFLOAT8

CANN_VERSIONS = ("9.0", "9.1", "9.2")
HALVES = (torch.float16, torch.bfloat16)
ABSORBED_MLA, PER_TILE = 2, 2  # the only attention_mode, and the only key_quant_mode
INDEXER, QUANTISED_INDEXER = "npu_lightning_indexer", "npu_quant_lightning_indexer"
ATTENTION, QUANTISED_ATTENTION = "npu_sparse_flash_attention", "npu_kv_quant_sparse_flash_attention"
Dtypes = tuple[torch.dtype, ...]
Heads = Sizes | Collection[int]

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_ALL_FP16 = (torch.float16, torch.float16, torch.float16)
_FP32_SCALES = (torch.bfloat16, torch.float32, torch.float32)
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)
_SCATTERED = (*HALVES, torch.float32, torch.bool, torch.int64, torch.int8)
# These three are in the docs.
_PAGE_SIZES = Sizes(1024, step=16)
_QUANTISED_TOP_K = Sizes(2048)
_FLOAT_TOP_K = Sizes(2048, also=(3072, 4096, 5120, 6144, 7168, 8192))
_SMOOTHING_GROUPS = Sizes(1024)  # quant/dynamic_quant's tiling


class Chip(NamedTuple):
    name: str
    device_name: str  # one of its family
    soc_versions: range  # torch_npu's numbers for the family
    memory: int  # bytes on one `device_name`: hicann/runtime src/platform/platform_config
    # None: no particular version. That takes whatever any version does, and checks no strides.
    cann: str | None

    # quant/dynamic_quant's op_api and tiling.
    codes: Dtypes
    quant_modes: tuple[str, ...]
    takes_dst_type_max: bool

    # quant/dynamic_block_quant's tiling and kernel.
    block_codes: Dtypes
    block_inputs: Dtypes
    block_rows: tuple[int, ...]
    block_columns: tuple[int, ...]
    # Block quantisation takes x * (1 / amax * 127), and keeps NaN and infinity in amax.
    multiplies_by_reciprocal: bool

    # The two indexers' docs and kernels.
    heads: Heads
    quantised_heads: Heads
    fp32_weights: bool
    # For each quantised key dtype, the dtypes of (weights, query scale, key scale).
    factors: Mapping[torch.dtype, tuple[Dtypes, ...]]
    # The indexer sorts fp32 scores. Otherwise it selects on bfloat16 ones, in no order.
    sorts: bool

    # The two attention operators' docs, tiling and kernels.
    attention_heads: Heads
    quantised_attention_heads: Heads
    attended_codes: Dtypes
    sparse_block: int  # the largest
    sinks: bool
    # Otherwise attention reads no more entries than a row has visible keys.
    reads_every_entry: bool

    # The operators that read a cache in place though its pages lie apart: their docs.
    reads_spaced_pages: tuple[str, ...]
    # Those that refuse a cache with any other gaps. The rest copy it: attention/*/op_host/*_def.cpp
    # and aclnn_quant_lightning_indexer.cpp.
    refuses_gaps: tuple[str, ...]

    # index/scatter_nd_update's op_api and kernel.
    scattered: Dtypes
    scatter_skips: bool  # it skips index -1; otherwise one of its kernels writes outside the cache
    scatters_spaced_rows: bool  # in place; otherwise through a copy of them all
    # attention/scatter_pa_kv_cache's kernel for this chip is known to skip negative slots. Its docs
    # do not promise that, but vllm-ascend relies on it with CANN 9.1.
    paged_scatter_skips: bool

    @property
    def label(self) -> str:
        return self.name if self.cann is None else f"{self.name} with CANN {self.cann}"

    def unsupported_block_quant(
        self, x: torch.dtype, code: torch.dtype, rows: int, columns: int, dst_type_max: float
    ) -> str | None:
        maxima = (0, 15, 56, 224, 32768) if self.takes_dst_type_max else (0,)
        return self.first_limit(
            unsupported("x", x, self.block_inputs),
            _unsupported_code(code, self.block_codes),
            unsupported("dst_type_max", dst_type_max, maxima),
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
        groups: int = 1,
    ) -> str | None:
        return self.first_limit(
            unsupported("input", x, HALVES),
            None if smooth is None else unsupported("smooth_scales", smooth, (x,)),
            _unsupported_code(code, self.codes),
            None if self.takes_dst_type_max else unsupported("dst_type_max", dst_type_max, (0,)),
            unsupported("quant_mode", mode, self.quant_modes),
            self.cann and unsupported("group_index's length", groups, _SMOOTHING_GROUPS),
        )

    def indexer_heads(self, dtype: torch.dtype) -> Heads:
        return self.heads if dtype in HALVES else self.quantised_heads

    def unsupported_indexer(
        self, dtype: torch.dtype, heads: int, width: int, page_size: int | None, k: int
    ) -> str | None:
        return self.first_limit(
            unsupported("query", dtype, (*HALVES, *self.factors)),
            unsupported("query's heads", heads, self.indexer_heads(dtype)),
            unsupported("query's channels", width, (128,)),
            self.unsupported_page_size(page_size),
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
        quantised: bool = False,
    ) -> str | None:
        counts = self.quantised_attention_heads if quantised else self.attention_heads
        return self.first_limit(
            unsupported("query", dtype, HALVES),
            unsupported("query's heads", heads, counts),
            unsupported("key's heads", kv_heads, (1,)),
            unsupported("query's channels", width, (512,)),
            unsupported("query_rope's channels", rope, (64,)),
            self.unsupported_page_size(page_size),
            "sinks: expected None, got a tensor" if sinks and not self.sinks else None,
        )

    def unsupported_page_size(self, size: int | None) -> str | None:
        return None if size is None else unsupported("key's block size", size, _PAGE_SIZES)

    def float_weights(self, query: torch.dtype) -> Dtypes:
        return (query, torch.float32) if self.fp32_weights else (query,)

    def first_limit(self, *reasons: str | None) -> str | None:
        reason = first_reason(*reasons)
        return None if reason is None else f"{reason} (the limit on {self.label})"


def _unsupported_code(code: torch.dtype, codes: Dtypes) -> str | None:
    return unsupported("dst_type", FORMATS[code].name, [FORMATS[each].name for each in codes])


_A2 = Chip(
    name="A2",
    device_name="Ascend910B1",
    soc_versions=range(220, 240),
    memory=64 << 30,
    cann=None,
    codes=(torch.int8,),
    quant_modes=("pertoken",),
    takes_dst_type_max=True,
    block_codes=(torch.int8,),
    block_inputs=HALVES,
    block_rows=(1,),
    block_columns=(128,),
    multiplies_by_reciprocal=True,
    heads=Sizes(64),
    quantised_heads=Sizes(64),
    fp32_weights=True,
    factors={torch.int8: (_ALL_FP16,)},
    sorts=True,
    attention_heads=_POWERS_OF_TWO,
    quantised_attention_heads=_POWERS_OF_TWO,
    attended_codes=(torch.int8,),
    sparse_block=128,
    sinks=False,
    reads_every_entry=False,
    reads_spaced_pages=(QUANTISED_INDEXER,),
    refuses_gaps=(),
    scattered=(*_SCATTERED, torch.int16, torch.int32),
    scatter_skips=False,
    scatters_spaced_rows=True,
    paged_scatter_skips=True,
)
_A3 = _A2._replace(name="A3", device_name="Ascend910_9391", soc_versions=range(250, 260))
_A5 = Chip(
    name="A5",
    device_name="Ascend950PR_9579",
    soc_versions=range(260, 261),
    memory=128 << 30,
    cann=None,
    codes=tuple(FORMATS),
    quant_modes=("pertoken", "pertensor", "perchannel"),
    takes_dst_type_max=True,
    block_codes=tuple(FORMATS),
    block_inputs=(*HALVES, torch.float32),
    block_rows=(1, 64, 128, 256, 512),
    block_columns=(64, 128, 192, 256),
    multiplies_by_reciprocal=False,
    heads=(8, 16, 24, 32, 64),
    quantised_heads=(8, 16, 24, 32, 64),
    fp32_weights=False,
    factors={
        torch.int8: (_ALL_FP16,),
        torch.float8_e4m3fn: (_FP32_SCALES, _ALL_FP16),
        HIFLOAT8: (_FP32_SCALES,),
    },
    sorts=False,
    attention_heads=Sizes(128),
    quantised_attention_heads=Sizes(128),
    attended_codes=(torch.int8, torch.float8_e4m3fn, HIFLOAT8),
    sparse_block=1,
    sinks=True,
    reads_every_entry=True,
    reads_spaced_pages=(INDEXER, QUANTISED_INDEXER, ATTENTION, QUANTISED_ATTENTION),
    refuses_gaps=(),
    scattered=(*_SCATTERED, *_FP8, torch.uint8, torch.float8_e8m0fnu),
    scatter_skips=True,
    scatters_spaced_rows=True,
    paged_scatter_skips=False,
)
CHIPS = {chip.name: chip for chip in (_A2, _A3, _A5)}


def chip_for(name: str, cann: str | None) -> Chip:
    name = checks.as_choice("chip", name, CHIPS)
    if cann is None:
        return CHIPS[name]
    return _with_cann(name, checks.as_choice("cann", cann, CANN_VERSIONS))


@functools.cache
def _with_cann(name: str, cann: str) -> Chip:
    """Take away what every version refuses, then what each one added, back to this one."""
    chip, a5 = CHIPS[name]._replace(cann=cann, refuses_gaps=(QUANTISED_INDEXER,)), name == "A5"
    if a5:
        chip = chip._replace(
            quantised_attention_heads=tuple(sorted((*_POWERS_OF_TWO, 48))),
            refuses_gaps=(INDEXER, QUANTISED_INDEXER, ATTENTION, QUANTISED_ATTENTION),
            scattered=(*_SCATTERED, *_FP8, torch.uint8),
        )
    if a5 and cann in ("9.0", "9.1"):
        chip = chip._replace(
            block_codes=(*_FP8, HIFLOAT8),
            block_inputs=HALVES,
            block_rows=(1, 128, 256, 512),
            reads_spaced_pages=(QUANTISED_INDEXER,),
        )
    if cann == "9.0":
        chip = chip._replace(takes_dst_type_max=False, quantised_heads=(64,), reads_spaced_pages=())
        chip = chip._replace(paged_scatter_skips=False)
    if a5 and cann == "9.0":
        chip = chip._replace(
            scattered=(*_SCATTERED, *_FP8, torch.float8_e8m0fnu), scatters_spaced_rows=False
        )
    return chip
