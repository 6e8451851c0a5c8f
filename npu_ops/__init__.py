"""PyTorch operators for DeepSeek-V3.2 sparse attention."""

from npu_ops.dispatch import describe_backend
from npu_ops.errors import BackendUnavailable, ParametersInvalid
from npu_ops.ops.block_dequant import block_dequant
from npu_ops.ops.block_quant import npu_dynamic_block_quant
from npu_ops.ops.dynamic_quant import npu_dynamic_quant
from npu_ops.ops.fa_block_quant import fa_block_quant_preprocess
from npu_ops.ops.indexer import lightning_indexer, lightning_indexer_scores
from npu_ops.ops.indexer_compute import lightning_indexer_decode_compute
from npu_ops.ops.indexer_configs import LightningIndexerConfigs
from npu_ops.ops.indexer_decode import lightning_indexer_decode
from npu_ops.ops.per_token_quant import (
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
)
from npu_ops.ops.topk import topk

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailable",
    "LightningIndexerConfigs",
    "ParametersInvalid",
    "block_dequant",
    "describe_backend",
    "fa_block_quant_preprocess",
    "lightning_indexer",
    "lightning_indexer_decode",
    "lightning_indexer_decode_compute",
    "lightning_indexer_scores",
    "masked_per_token_quant",
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "per_token_quant",
    "per_token_quant_padding",
    "topk",
]
