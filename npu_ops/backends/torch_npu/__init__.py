"""Calls into the vendor's operators."""

from npu_ops.backends.interface import Backend, Kernel
from npu_ops.backends.torch_npu import attention, indexer, vendor
from npu_ops.backends.torch_npu import kv_cache as scatter
from npu_ops.backends.torch_npu import quantisation as quantise

_INDEXER = Kernel(indexer.run, indexer.refusal)
_BLOCK_QUANT = Kernel(quantise.by_block, quantise.block_refusal)

BACKEND = Backend(
    name="torch_npu",
    device_type="npu",
    kernels={
        "lightning_indexer": _INDEXER,
        "lightning_indexer_decode": _INDEXER,
        "npu_dynamic_block_quant": _BLOCK_QUANT,
        "npu_dynamic_quant": Kernel(quantise.by_row, quantise.row_refusal),
        "fa_block_quant_preprocess": _BLOCK_QUANT,
        "sparse_attention": Kernel(attention.run, attention.refusal),
        "write_cache": Kernel(scatter.run, scatter.refusal),
    },
    unusable=vendor.unusable,
    detail=lambda: f"the vendor's operators, on {vendor.chip().name}",
    simulator=vendor.stand_in,
)
