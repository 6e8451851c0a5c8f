"""A stand-in for torch_npu: the vendor's signatures and results, computed by npu_ops."""

from typing import NoReturn

from npu_ops.compat.torch_npu import npu
from npu_ops.compat.torch_npu._attention import (
    npu_kv_quant_sparse_flash_attention,
    npu_sparse_flash_attention,
)
from npu_ops.compat.torch_npu._indexers import npu_lightning_indexer, npu_quant_lightning_indexer
from npu_ops.compat.torch_npu._quantisers import npu_dynamic_block_quant, npu_dynamic_quant
from npu_ops.compat.torch_npu._scatter import npu_scatter_nd_update_

__all__ = [
    "npu",
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "npu_kv_quant_sparse_flash_attention",
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_scatter_nd_update_",
    "npu_sparse_flash_attention",
]
__version__ = "2.13.0"  # the release whose signatures these are
IS_STAND_IN = True

# The vendor's dtype constants: 256 + CANN's number.
float32 = 256
float16 = 257
int8 = 258
int32 = 259
uint8 = 260
bfloat16 = 283
int4 = 285
hifloat8 = 290
float8_e5m2 = 291
float8_e4m3fn = 292
float8_e8m0fnu = 293
float4_e2m1fn_x2 = 296
float4_e1m2fn_x2 = 297


def __getattr__(name: str) -> NoReturn:
    operators = ", ".join(each for each in __all__ if each.startswith("npu_"))
    raise AttributeError(f"npu_ops' stand-in has no torch_npu.{name}; it has {operators}")
