"""PyTorch operators for DeepSeek-V3.2 sparse attention."""

from npu_ops.backends.calls.decoder import DecoderInfo
from npu_ops.cache import CacheUsage, KVCache, PagedCache, PrefixStore
from npu_ops.dispatch import describe_backend
from npu_ops.errors import BackendUnavailable, CacheFileError, CacheFull, ParametersInvalid
from npu_ops.ops.attention_mask import build_attention_mask
from npu_ops.ops.block_dequant import block_dequant
from npu_ops.ops.block_quant import npu_dynamic_block_quant
from npu_ops.ops.decoder_info import AttentionScales, build_decoder_info
from npu_ops.ops.dynamic_quant import npu_dynamic_quant
from npu_ops.ops.fa_block_quant import fa_block_quant_preprocess
from npu_ops.ops.indexer import lightning_indexer, lightning_indexer_scores
from npu_ops.ops.indexer_compute import lightning_indexer_decode_compute
from npu_ops.ops.indexer_configs import LightningIndexerConfigs
from npu_ops.ops.indexer_decode import lightning_indexer_decode
from npu_ops.ops.mask_config import BlockSparse, MaskConfig
from npu_ops.ops.packed_views import PackedViews, packed_views
from npu_ops.ops.packing import pack_tokens, unpack_tokens
from npu_ops.ops.per_token_quant import (
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
)
from npu_ops.ops.prolog import indexer_prolog
from npu_ops.ops.rotary import rotary_inv_freq
from npu_ops.ops.rotary_config import RotaryConfig
from npu_ops.ops.slots import positions_to_slots
from npu_ops.ops.sparse_attention import sparse_attention
from npu_ops.ops.topk import topk
from npu_ops.ops.write_cache import write_cache, write_quantised_cache

__version__ = "0.1.0"

__all__ = [
    "AttentionScales",
    "BackendUnavailable",
    "BlockSparse",
    "CacheFileError",
    "CacheFull",
    "CacheUsage",
    "DecoderInfo",
    "KVCache",
    "LightningIndexerConfigs",
    "MaskConfig",
    "PackedViews",
    "PagedCache",
    "ParametersInvalid",
    "PrefixStore",
    "RotaryConfig",
    "block_dequant",
    "build_attention_mask",
    "build_decoder_info",
    "describe_backend",
    "fa_block_quant_preprocess",
    "indexer_prolog",
    "lightning_indexer",
    "lightning_indexer_decode",
    "lightning_indexer_decode_compute",
    "lightning_indexer_scores",
    "masked_per_token_quant",
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "pack_tokens",
    "packed_views",
    "per_token_quant",
    "per_token_quant_padding",
    "positions_to_slots",
    "rotary_inv_freq",
    "sparse_attention",
    "topk",
    "unpack_tokens",
    "write_cache",
    "write_quantised_cache",
]
