"""PyTorch operators for DeepSeek's sparse attention."""

from npu_ops import _torch_import  # noqa: F401 (it must come first)

# isort: split
from npu_ops import _pickle_names
from npu_ops.cache import CacheUsage, KVCache, PagedCache, PrefixStore
from npu_ops.dispatch import describe_backend
from npu_ops.errors import BackendUnavailable, CacheFileError, CacheFull, ParametersInvalid
from npu_ops.integrations.pypto_graph import lightning_indexer_decode_compute
from npu_ops.ops.attention import statistics as _statistics  # noqa: F401 (registers its op)
from npu_ops.ops.attention.compressed import compressed_attention
from npu_ops.ops.attention.sparse import sparse_attention
from npu_ops.ops.compression.compress import compress
from npu_ops.ops.indexer.configs import LightningIndexerConfigs
from npu_ops.ops.indexer.decode import lightning_indexer_decode
from npu_ops.ops.indexer.lightning_indexer import lightning_indexer, lightning_indexer_scores
from npu_ops.ops.indexer.prolog import indexer_prolog
from npu_ops.ops.indexer.topk import topk
from npu_ops.ops.kv_cache.packed_views import PackedViews, packed_views
from npu_ops.ops.kv_cache.slots import positions_to_slots
from npu_ops.ops.kv_cache.write import write_cache, write_quantised_cache
from npu_ops.ops.kv_cache.write_packed import mxfp4_quant, write_packed_cache
from npu_ops.ops.metadata.calls import DecoderInfo
from npu_ops.ops.metadata.decoder_info import AttentionScales, build_decoder_info
from npu_ops.ops.metadata.mask import build_attention_mask
from npu_ops.ops.metadata.mask_config import BlockSparse, MaskConfig
from npu_ops.ops.metadata.packing import pack_tokens, unpack_tokens
from npu_ops.ops.metadata.rotary import rotary_inv_freq
from npu_ops.ops.metadata.rotary_config import RotaryConfig
from npu_ops.ops.quantisation.block import npu_dynamic_block_quant
from npu_ops.ops.quantisation.dequant import block_dequant
from npu_ops.ops.quantisation.dynamic import npu_dynamic_quant
from npu_ops.ops.quantisation.fa_block import fa_block_quant_preprocess
from npu_ops.ops.quantisation.per_token import (
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
)

__version__ = "0.2.0"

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
    "compress",
    "compressed_attention",
    "describe_backend",
    "fa_block_quant_preprocess",
    "indexer_prolog",
    "lightning_indexer",
    "lightning_indexer_decode",
    "lightning_indexer_decode_compute",
    "lightning_indexer_scores",
    "masked_per_token_quant",
    "mxfp4_quant",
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
    "write_packed_cache",
    "write_quantised_cache",
]

_pickle_names.register()
