"""PyTorch operators for DeepSeek-V3.2 sparse attention."""

from npu_ops.dispatch import describe_backend
from npu_ops.errors import BackendUnavailable, ParametersInvalid
from npu_ops.ops.indexer import lightning_indexer, lightning_indexer_scores
from npu_ops.ops.indexer_configs import LightningIndexerConfigs
from npu_ops.ops.indexer_decode import lightning_indexer_decode
from npu_ops.ops.topk import topk

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailable",
    "LightningIndexerConfigs",
    "ParametersInvalid",
    "describe_backend",
    "lightning_indexer",
    "lightning_indexer_decode",
    "lightning_indexer_scores",
    "topk",
]
