"""npu_ops in transformers' models."""

from npu_ops.integrations.transformers.model_cache import ModelCache

__all__ = ["ModelCache"]
